"""Any text as LaTeX that compiles, and report.tex, which sets a study's table and figures in a paper."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_letters

from bench.reporting.wording import ABSENT

GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau upsilon"
GREEK += " phi chi psi omega"
CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P _ Sigma T Upsilon Phi X Psi Omega"
MATHEMATICS = {
    **{
        chr(first + place): name if len(name) == 1 else f"\\{name}"
        for first, names in ((ord("α"), GREEK), (ord("Α"), CAPITALS))
        for place, name in enumerate(names.split())
        if name != "_"
    },
    **{sign: sign for sign in "<>|"},
    "‖": r"\|",
    "∇": r"\nabla",
    "∞": r"\infty",
    "−": "-",
    "×": r"\times",
    "±": r"\pm",
    "≥": r"\ge",
    "≤": r"\le",
    "↑": r"\uparrow",
    "↓": r"\downarrow",
    "†": r"\dagger",
    "‡": r"\ddagger",
    "µ": r"\mu",
    "·": r"\cdot",
    "₁": "_1",
    "₂": "_2",
    "ᵢ": "_i",
    "ⱼ": "_j",
    "²": "^2",
    "½": r"\frac12",
    "\\": r"\backslash",
}
ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # or they are read as arguments of the \\ before them
    **{sign: f"${name}$" for sign, name in MATHEMATICS.items()},
    "~": r"\~{}",
    "^": r"\^{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    ABSENT: "--",
    "…": r"\dots{}",
}
# The accented letters that pdfLaTeX sets with no package, in its default font encoding.
LATIN = set(map(chr, range(0xC0, 0x17F))) - set("ÐÞð÷þĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų")
ACROSS, DOWN = 2, 3  # figures in one float
MOST_WAITING = 12  # floats. LaTeX stops with an error if too many wait for a place


def escaped(text: str) -> str:
    """On one line. Empty braces keep -- from becoming a dash."""
    text = re.sub("-(?=-)", "-\0", " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split()))
    found = "".join("{}" if letter == "\0" else _letter(letter) for letter in text.replace("φ\u0303", "\1"))
    return found.replace("$$", "${}$")


def _letter(letter: str) -> str:
    """LuaLaTeX and XeLaTeX get any letter as it is. One that would stop pdfLaTeX is spelled out there."""
    if letter == "\1":
        return r"$\tilde\phi$"
    if letter in ESCAPES or letter in LATIN or (letter.isascii() and letter.isprintable()):
        return ESCAPES.get(letter, letter)
    if not letter.isprintable():
        return " "
    plain = "".join(part for part in unicodedata.normalize("NFKD", letter) if part in ascii_letters or part.isdecimal())
    spelled = plain if plain and plain.isascii() else f"[U+{ord(letter):04X}]"
    return rf"{{\ifdefined\Umathchar {letter}\else {spelled}\fi}}"


def figure_floats(label: str, caption: str, files: Sequence[tuple[str, float]], legend: str) -> Iterator[str]:
    """Figures of a column's width, each with the height in points of its legend.

    One alone takes a column. Several take the page's width, and share the figure `legend` in place of their own.
    """
    for start in range(0, len(files), ACROSS * DOWN):
        if len(files) == 1:
            lines = [_graphic(files[0][0], r"width=0.48\textwidth")]
        else:
            lines = [_graphic(legend, r"width=0.9\textwidth") + r"\par"]
            for place, (stem, height) in enumerate(files[start : start + ACROSS * DOWN], 1):
                cropped = _graphic(stem, rf"width=0.45\textwidth, trim=0 {height:.1f} 0 7, clip")
                lines.append(cropped + (r"\quad" if place % ACROSS else r"\par"))
        words = rf"Figure~\ref{{fig:{label}}}, continued." if start else escaped(caption)
        yield _float("figure" + "*" * (len(files) > 1), lines, words, label + f"-{start}" * bool(start))


def wide_float(stem: str, caption: str, inches: float) -> str:
    """A figure at its own width, as a share of a page of 6.75 inches."""
    graphic = _graphic(stem, rf"width={min(1, inches / 6.75):.2f}\textwidth")
    return _float("figure" + "*" * (inches > 3.3), [graphic], escaped(caption), stem)


def report_tex(floats: Sequence[str]) -> str:
    """A part for `\\input` from any folder. Compiled alone, it is a two-column document."""
    body = [r"\input{\benchfolder tables/results.tex}"]
    body += [text + "\n\\clearpage" * (not count % MOST_WAITING) for count, text in enumerate(floats, 1)]
    return "\n".join(
        [
            "% Written by adagrad-bench, which replaces it with each report. Copy it before you edit it.",
            r"% Compile it alone, or \input it in a paper that loads booktabs and graphicx.",
            r"\edef\benchfolder{\ifx\CurrentFilePath\empty\else\CurrentFilePath/\fi}",
            r"\expandafter\ifx\csname @nodocument\endcsname\relax \def\benchend{}\else",
            r"  \documentclass[twocolumn]{article}",
            r"  \usepackage{booktabs, graphicx}",
            r"  \def\benchend{\end{document}}",
            r"  \begin{document}",
            "\\fi\n",
            *body,
            "\\benchend\n",
        ]
    )


def _graphic(stem: str, options: str) -> str:
    return rf"\includegraphics[{options}]{{\benchfolder figures/{stem}.pdf}}"


def _float(kind: str, lines: Sequence[str], caption: str, label: str) -> str:
    inner = [r"\centering", *lines, rf"\caption{{{caption}}}", rf"\label{{fig:{label}}}"]
    return "\n".join([rf"\begin{{{kind}}}[tp]", *(f"  {line}" for line in inner), rf"\end{{{kind}}}"])
