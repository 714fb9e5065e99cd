"""Numbers as tables and summaries show them. Importing this is cheap, as a batch needs it."""


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def compact(number: int | None) -> str:
    """Three digits and a suffix."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number and number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return str(number) if number else "-"


def percent(share: float | None) -> str:
    return "-" if share is None else "0" if not share else "<0.01%" if share < 5e-5 else f"{share:.2%}"


def decibels(snr: float | None) -> str:
    return "-" if snr is None else f"{snr:.1f}"
