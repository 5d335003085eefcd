"""Feeds a parser."""


def pieces_of(parser, parts):
    """The pieces as pairs, with neighbours of one kind joined."""
    joined = []
    for piece in [*(piece for part in parts for piece in parser.feed(part)), *parser.finish()]:
        if joined and joined[-1][0] == piece.kind != "call":
            joined[-1] = (piece.kind, joined[-1][1] + piece.text)
        else:
            joined.append((piece.kind, piece.text))
    return joined
