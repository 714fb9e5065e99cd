"""Numbers as tables and summaries show them. Importing this is cheap, as a batch needs it."""


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
