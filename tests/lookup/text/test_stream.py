import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from lookup.text.stream import Detokenizer, TextStream


def pieces_of(pieces, prompt=(), stops=(), reasoning=None):
    """What is released for each piece of bytes, with the flush last, and whether a stop was met."""
    vocabulary = [*prompt, *pieces]

    def decode(ids):
        return b"".join(vocabulary[i] for i in ids).decode(errors="replace")

    stream = TextStream(Detokenizer(decode, range(len(prompt))), stops, reasoning)
    released = []
    for token in range(len(prompt), len(vocabulary)):
        if not stream.stopped:
            released.append(stream.push(token))
    return [*released, stream.flush()], stream.stopped


def split(data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return [data[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@settings(max_examples=500)
@given(st.text("ab 你🦜", max_size=30), st.sets(st.integers(0, 60)), st.lists(st.text("ab你", min_size=1, max_size=4)))
def test_text_ends_before_the_first_completed_stop_however_it_is_tokenized(text, cuts, stops):
    released, stopped = pieces_of(split(text.encode(), cuts), stops=stops)
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(released) == (text[: min(matches)[1]] if matches else text)
    assert stopped == bool(matches)


@given(st.binary(max_size=30), st.sets(st.integers(0, 30)))
def test_any_bytes_stream_to_the_text_that_they_decode_to(data, cuts):
    assert "".join(pieces_of(split(data, cuts))[0]) == data.decode(errors="replace")


def test_only_what_could_become_a_stop_is_held_back():
    assert pieces_of([b"one <", b"b> <e", b"n"], stops=["<end>"])[0] == ["one ", "<b> ", "", "<en"]


@pytest.mark.parametrize(
    ("opener", "text", "kept"),
    [
        ("<t>", "\n<t>a\nb</t>\n\nc\nd", "\n<t>a\nb</t>\n\nc"),
        ("", "a\nb</t>\nc\nd", "a\nb</t>\nc"),
        ("", "a\nb", "a\nb"),
        ("<t>", "a<t>\nb</t>", "a<t>"),
        ("<t>", " \n<x", " "),
        ("<t>", " \n<t", " "),
    ],
)
def test_stop_strings_apply_only_after_the_reasoning(opener, text, kept):
    for pieces in ([text.encode()], [letter.encode() for letter in text]):
        released, stopped = pieces_of(pieces, stops=["\n"], reasoning=(opener, "</t>"))
        assert ("".join(released), stopped) == (kept, kept != text)


def test_a_prompt_that_ends_inside_a_character_does_not_leak():
    assert "".join(pieces_of([b"\xa0", b"!"], prompt=[b"secret", b"\xe4\xbd"])[0]) == "\ufffd!"


def test_sentencepiece_spaces_and_byte_fallback_survive():
    vocabulary = ["▁Say", "▁hi", "▁", "<0xE4>", "<0xBD>", "<0xA0>", "<0xE4>", "<0xBD>", "<0xA0>", "▁ok"]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    detokenizer = Detokenizer(lambda ids: decoders.Sequence(steps).decode([vocabulary[i] for i in ids] or ["x"]), [0])
    assert "".join(map(detokenizer.push, range(1, 10))) + detokenizer.flush() == " hi 你你 ok"


@pytest.mark.parametrize("piece", [b"\xff", "\N{REPLACEMENT CHARACTER}".encode(), b"\xe4"])
def test_a_long_run_of_broken_characters_is_decoded_in_bounded_windows(piece):
    decoded = []
    detokenizer = Detokenizer(lambda ids: decoded.append(len(ids)) or (piece * len(ids)).decode(errors="replace"), [])
    text = "".join(detokenizer.push(0) for _ in range(5000)) + detokenizer.flush()
    assert text == "\N{REPLACEMENT CHARACTER}" * 5000 and max(decoded) < 40


def test_stop_strings_that_nearly_match_are_compared_only_a_few_times_for_each_character():
    compared = []

    class Stop(str):
        def startswith(self, text):
            compared.append(text)
            return super().startswith(text)

    stops = [Stop("a" * (500 + n) + "b" + "a" * (523 - n)) for n in range(64)]
    released, stopped = pieces_of([b"a"] * 1500, stops=stops)
    assert ("".join(released), stopped) == ("a" * 1500, False) and len(compared) < 3 * 1500
