import torch

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear
from lookup.models.transforms.fuse import fuse_linears


def column(*values, dtype=torch.float32):
    return Matrix.of(torch.tensor(values, dtype=dtype)[:, None])


def test_each_experts_rows_stay_together_and_a_missing_bias_is_zero():
    gate = Linear(column(1, 2, 3, 4))
    up = Linear(column(5, 6), bias=torch.tensor([50.0, 60.0]))
    [fused] = fuse_linears([gate, up], experts=2)
    assert fused.matrix.floats().flatten().tolist() == [1, 2, 5, 3, 4, 6]
    assert fused.bias.tolist() == [0, 0, 50, 0, 0, 60]
    assert fused.sizes == [2, 1]


def test_only_neighbours_of_one_format_are_fused_and_a_lone_matrix_keeps_its_identity():
    matrices = [column(1), column(2, 3), column(4, dtype=torch.float16), column(5)]
    fused = fuse_linears([Linear(matrix) for matrix in matrices])
    assert [each.sizes for each in fused] == [[1, 2], [1], [1]]
    assert fused[1].matrix is matrices[2]
    assert all(each.bias is None for each in fused)
