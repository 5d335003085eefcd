"""Which model gets which flag, from the command line and from --config."""

import pytest

from lookup import LoadError

CONFIG = """\ufeffport = 81\r
max_model_len = "4K"
no-history = true
enable-prefix-caching = false
api-key = ["a", "b"]

[[models]]
model = "a/chat"
Served-Model-Name = ["chat", "other"]
lora-modules = { sql = "p/sql" }
limit-mm-per-prompt = { image = 2 }
reasoning = "off"

[[models]]
model = "a/second"
ctx-size = 512
no-history = false
temperature = 0.5
"""


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "lookup.toml").write_text(text, encoding="utf-8")
        return f"--config {tmp_path / 'lookup.toml'}"

    return write


def column(models, name):
    return [model[name] for model in models]


def test_flags_that_describe_one_model_are_the_first_ones_and_the_rest_are_shared(settings):
    line = "--port 0 a/b c/d -a x --lora y.gguf -md s.gguf --threads 3 --reasoning off"
    models = settings(line, LOOKUP_REVISION="v2", LOOKUP_MODEL="e/f")
    assert column(models, "model") == ["a/b", "c/d"]
    assert column(models, "names") == [["x"], []]
    assert column(models, "lora_modules") == [{"y": "y.gguf"}, {}]
    assert column(models, "draft_model") == ["s.gguf", None]
    assert column(models, "revision") == ["v2", None]
    assert column(models, "threads") == [3, 3]
    assert column(models, "template_variables") == [{"enable_thinking": False}] * 2


def test_the_variables_model_may_have_spaces(settings):
    assert settings("", LOOKUP_MODEL="my models/a")["model"] == "my models/a"


def test_each_table_has_its_own_flags_and_inherits_the_files(settings, config):
    models = settings(config(CONFIG), LOOKUP_MODEL="e/f")
    assert column(models, "model") == ["a/chat", "a/second"]
    assert column(models, "names") == [["chat", "other"], []]
    assert column(models, "max_model_len") == [4096, 512]
    assert column(models, "use_history") == [False, True]
    assert column(models, "prefix_cache") == [False, False]
    assert column(models, "lora_modules") == [{"sql": "p/sql"}, {}]
    assert column(models, "max_images") == [2, 16]
    assert column(models, "sampling_defaults") == [{}, {"temperature": 0.5}]
    assert column(models, "template_variables") == [{"enable_thinking": False}, {}]
    assert (models[0]["port"], models[0]["keys"]) == (81, ["a", "b"])


def test_the_command_line_replaces_the_files_top_but_not_a_table(settings, config):
    models = settings(f"x/y {config(CONFIG)} --port 82 -c 1000 --api-key c")
    assert column(models, "model") == ["x/y", "a/chat", "a/second"]
    assert column(models, "max_model_len") == [1000, 1000, 512]
    assert (models[0]["port"], models[0]["keys"]) == (82, ["c"])


def test_a_file_needs_no_table_for_one_model(settings, config):
    file = config('model = "a/b"\nthreads = 2').split()[1]
    found = settings("", LOOKUP_CONFIG=file)
    assert (found["model"], found["threads"]) == ("a/b", 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 80", "not valid TOML.*line 1"),
        ('[[model]]\nname = "a"', r"\[\[models\]\]"),
        ("[[models]]\nthreads = 1", "needs model ="),
        ('[[models]]\nmodel = "a"\napi-key = "k"', "api-key is the whole server's"),
        ('[[models]]\nmodel = "a"\nmax-model-length = 5', "Did you mean --max-model-len"),
        ('[[models]]\nmodel = "a"\nthreads = "many"', "--threads"),
        ('[[models]]\nmodel = "a"\nhistory = "h"\n' * 2, "same --history"),
        ("api-key = []", "--api-key is empty"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(settings, config, text, cause):
    with pytest.raises(LoadError, match=cause):
        settings(config(text))


def test_a_missing_file_is_reported(settings, tmp_path):
    with pytest.raises(LoadError, match="Can't read --config"):
        settings(f"--config {tmp_path / 'none.toml'}")
