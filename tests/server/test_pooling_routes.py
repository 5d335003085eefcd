import json
import threading

import numpy as np
import pytest

from lookup_server.api.rerank import RERANK_PATHS
from tests.support.hosting import hosting_all
from tests.support.poolers import WIDTH, add_modules, letter_tokenizer, open_pooler, pooled, save_tiny_encoder
from tests.support.servers import wait_until

TEXTS = ["a cat", "the lazy dog", "fox"]
LONG = "far too long " * 20


@pytest.fixture(scope="module")
def poolers(tmp_path_factory):
    embedder = add_modules(save_tiny_encoder(tmp_path_factory.mktemp("embedder")), Pooling={}, Normalize={})
    reranker = save_tiny_encoder(tmp_path_factory.mktemp("reranker"), labels=1)
    return {"embedder": open_pooler(embedder), "reranker": open_pooler(reranker)}


@pytest.fixture(scope="module")
def served(poolers):
    with hosting_all(poolers) as hosted:
        yield hosted


def post(served, path, **body):
    status, text = served.request("POST", path, body)
    assert status == 200, text
    return json.loads(text)


def vectors(served, given, **fields):
    answer = served.client.embeddings.create(model="embedder", input=given, **fields)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data], np.float32)


def test_the_sdk_gets_the_same_vectors_for_texts_and_ids_in_either_format(served, poolers):
    expected = pooled(poolers["embedder"], TEXTS)
    ids = letter_tokenizer()(TEXTS)["input_ids"]
    for given in (TEXTS, ids):
        np.testing.assert_array_equal(vectors(served, given), expected)
        np.testing.assert_array_equal(vectors(served, given, encoding_format="float"), expected)
        np.testing.assert_allclose(vectors(served, given[0]), expected[:1], atol=1e-6)
    answer = post(served, "/v1/embeddings", input=TEXTS)
    assert (answer["object"], answer["model"]) == ("list", "embedder")
    assert answer["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))


def test_a_large_answer_arrives_whole_and_in_order(served):
    np.testing.assert_allclose(vectors(served, TEXTS * 400), np.tile(vectors(served, TEXTS), (400, 1)), atol=1e-5)


def test_dimensions_cut_a_vector_and_normalize_it_again(served):
    start = vectors(served, TEXTS)[:, :5]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(served, TEXTS, dimensions=5), expected, atol=1e-6)


def test_truncation_keeps_the_start_and_the_special_tokens(served):
    cut = vectors(served, LONG, extra_body={"truncate_prompt_tokens": 8})
    np.testing.assert_array_equal(cut, vectors(served, "far too"))
    assert post(served, "/v1/embeddings", input=LONG * 4000, truncate=True)["usage"]["total_tokens"] == 64


def test_ids_without_special_tokens_are_taken_when_the_client_says_so(served):
    assert post(served, "/v1/embeddings", input=[5, 6], add_special_tokens=False)["usage"]["total_tokens"] == 2


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("embeddings", {"input": ["a", LONG]}, "input", "is 64 tokens. input[1] has at least 202 tokens"),
        ("embeddings", {"input": [[15339, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[15, 19]]}, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [2, -1, 3]}, "input", "from 0 to 55"),
        ("embeddings", {"input": [2, 2**70, 3]}, "input", "from 0 to 55"),
        ("embeddings", {"input": []}, "input", "must not be empty"),
        ("embeddings", {"input": [[]]}, "input", "input[0] is empty"),
        ("embeddings", {"input": "", "add_special_tokens": False}, "input", "input[0] is empty"),
        ("embeddings", {"input": ["a", 1]}, "input", "should be a text"),
        ("embeddings", {"input": [True]}, "input", "should be a text"),
        ("embeddings", {}, "input", "required"),
        ("embeddings", {"input": "a", "dimensions": WIDTH + 1}, "dimensions", "from 1 to 32"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions", "from 1 to 32"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 65}, "truncate_prompt_tokens", "from 3 to 64"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "no prompt 'query'"),
        ("embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ("embeddings", {"input": "a", "model": "reranker"}, "model", "Use 'embedder'"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "embedder"}, "model", "Use 'reranker'"),
        ("rerank", {"query": "a", "documents": [LONG]}, "documents", "documents[0] has"),
        ("rerank", {"query": "a", "documents": []}, "documents", "must not be empty"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0]", "valid string"),
        ("rerank", {"query": "a"}, None, "either documents or texts"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "greater than"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(served, path, body, param, message):
    status, text = served.request("POST", f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert message in error["message"]


@pytest.mark.parametrize("path", RERANK_PATHS)
def test_documents_come_back_best_first(served, poolers, path):
    scores = pooled(poolers["reranker"], TEXTS, query="cat").tolist()
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    answer = post(served, path, query="cat", documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=2)
    assert answer["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}} for index in best
    ]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("reranker", 35)
    assert post(served, path, query="cat", texts=TEXTS, top_n=1) == [{"index": best[0], "score": scores[best[0]]}]


def test_max_tokens_per_doc_cuts_each_document(served):
    cut = post(served, "/v2/rerank", query="cat", documents=[LONG], max_tokens_per_doc=3, return_documents=False)
    whole = post(served, "/v2/rerank", query="cat", documents=["far"], return_documents=False)
    assert cut["results"] == whole["results"]
    assert "document" not in cut["results"][0]


def test_the_work_stops_when_the_client_leaves(served, poolers, monkeypatch):
    pooler = poolers["embedder"]
    compute = pooler.backend.compute
    batches = []
    resume = threading.Event()

    def held(inputs):
        batches.append(len(inputs))
        resume.wait(60)
        return compute(inputs)

    monkeypatch.setattr(pooler.backend, "compute", held)
    with served.connect() as connection:
        connection.request("POST", "/v1/embeddings", json.dumps({"input": TEXTS * 500}))
        wait_until(lambda: batches)
    wait_until(lambda: pooler.status().waiting == 0)
    resume.set()
    vectors(served, "next")
    assert batches[1:] == [1]


def test_the_openapi_document_describes_both_routes(served):
    schemas = json.loads(served.request("GET", "/openapi.json")[1])["components"]["schemas"]
    assert "dimensions" in schemas["EmbeddingRequest"]["properties"]
    assert "top_n" in schemas["RerankRequest"]["properties"]
