"""Breaks generated source into lines."""

from collections.abc import Sequence

LINE_WIDTH = 100


def fill_lines(words: Sequence[str], indent: int) -> list[str]:
    """Return the words, each followed by a comma, on as few lines as hold them."""
    lines: list[str] = []
    for word in words:
        if lines and indent + len(lines[-1]) + len(word) + 2 <= LINE_WIDTH:
            lines[-1] += f" {word},"
        else:
            lines.append(f"{word},")
    return lines


def format_items(opening: str, items: Sequence[str], closing: str, margin: int = 4) -> str:
    """Return the items between brackets, on one line if that fits after `margin` columns."""
    if margin + len(flat := f"{opening}{', '.join(items)}{closing}") <= LINE_WIDTH or not items:
        return flat
    return "\n    ".join([opening, *fill_lines(items, min(margin, 8) + 4)]) + f"\n{closing}"
