"""The Matplotlib style of all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from fontTools import subset
from matplotlib import font_manager

from hcl_bench.files import atomic_write

# DejaVu Sans ships with Matplotlib. The others cover CJK names on Linux, macOS and Windows.
FONT_FAMILIES = ("DejaVu Sans", "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei")
SMALL_FONT_FAMILY = "hcl_bench Sans 1"  # it names a cached file: increment it after a change
SMALL_FONT_CHARACTERS = "".join(map(chr, range(0x20, 0x7F))) + "±×λ†…−○"
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # automatic placement measures both axes at every draw
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.hinting": "no_hinting",  # faster, and sharp enough at 150 dpi
    "text.parse_math": False,  # user-defined names may contain "$"
}


@cache
def _register_small_font() -> None:
    """Register a subset of DejaVu Sans with the characters that most figures need.

    Every PDF embeds its font, and reading all of DejaVu Sans for that takes a quarter of a
    figure's time. Other characters come from FONT_FAMILIES.
    """
    path = Path(matplotlib.get_cachedir(), f"{SMALL_FONT_FAMILY}.ttf")
    if not path.exists():
        options = subset.Options(layout_features=["kern"], hinting=False, notdef_outline=True)
        options.drop_tables += ["FFTM", "MATH"]
        font = subset.load_font(font_manager.findfont(FONT_FAMILIES[0]).path, options)
        subsetter = subset.Subsetter(options)
        subsetter.populate(text=SMALL_FONT_CHARACTERS)
        subsetter.subset(font)
        with font, atomic_write(path) as file:
            font.save(file)
    entry = font_manager.FontEntry(str(path), name=SMALL_FONT_FAMILY, size="scalable")
    font_manager.fontManager.ttflist.append(entry)


@contextmanager
def use_figure_style() -> Iterator[None]:
    _register_small_font()
    # Matplotlib logs a warning for each listed family that is not installed.
    families = [name for name in FONT_FAMILIES if name in font_manager.get_font_names()]
    with (
        matplotlib.rc_context(RC_PARAMS | {"font.family": [SMALL_FONT_FAMILY, *families]}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
