"""Whole answers of the models that tests/lookup/engine/test_image_families.py leaves out."""

import pytest

from tests.support.answers import answer
from tests.support.converted_vision import ANSWER_TOKENS, CONVERTED_VISION, converted_model, expected, question
from tests.support.vision import reference_tokens


def greedy_tokens(start_engine, model, **options):
    engine = start_engine(model, dtype="float32", bigram_table=False, **options)
    return answer(engine, engine.render(question()), max_tokens=ANSWER_TOKENS).ids


@pytest.mark.parametrize("family", CONVERTED_VISION)
def test_a_gguf_model_answers_as_its_original_does(start_engine, family):
    tokens = greedy_tokens(start_engine, converted_model(family), mm_processor_kwargs=CONVERTED_VISION[family][1])
    assert tokens == expected(family)["answer"].tolist()


@pytest.mark.parametrize(
    ("family", "runner"),
    [("llava", "transformers"), ("llava", "cpu"), ("qwen2.5-vl", "transformers"), ("gemma4-unified", "cpu")],
)
def test_other_models_answer_as_transformers_does(start_engine, vision_folder, family, runner):
    folder = vision_folder(family)
    assert greedy_tokens(start_engine, folder, runner=runner) == reference_tokens(folder, question(), ANSWER_TOKENS)[1]
