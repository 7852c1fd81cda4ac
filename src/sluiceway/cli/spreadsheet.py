"""Text that a spreadsheet shows and does not run."""

FORMULA_MARKS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def as_text(cell: str) -> str:
    """Put an apostrophe before whatever a spreadsheet could take for a formula."""
    runs = cell.startswith(("\t", "\r")) or cell.lstrip().lstrip("\0").startswith(FORMULA_MARKS)
    return f"'{cell}" if runs else cell
