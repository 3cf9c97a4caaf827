"""A Markdown extension that adapts pages written for a repository browser to the offline site."""

import html
import re

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor
from markdown.preprocessors import Preprocessor

SOURCE_LINK_PATTERN = re.compile(
    r"\[(?P<text>[^]]+)\]\((?:\.\./)+(?P<path>(?:dbnpipe/|kernels/|luigi\.cfg)[^)]*)\)"
)
# What the arithmatex extension makes of $...$ and $$...$$
MATH_PATTERN = re.compile(
    r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<latex>.*?)\\[)\]]</(?P=tag)>', re.DOTALL
)


class SourceLinkPreprocessor(Preprocessor):
    """Replaces each link to a source file, which the site lacks, by its text and its path."""

    def run(self, lines: list[str]) -> list[str]:
        return [SOURCE_LINK_PATTERN.sub(r"\g<text> (`\g<path>`)", line) for line in lines]


class MathPostprocessor(Postprocessor):
    """Converts LaTeX to MathML, which browsers render without a script."""

    def run(self, text: str) -> str:
        def convert_match(match: re.Match[str]) -> str:
            display = "block" if match["tag"] == "div" else "inline"
            return convert(html.unescape(match["latex"]), display=display)

        return MATH_PATTERN.sub(convert_match, text)


class OfflineExtension(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(SourceLinkPreprocessor(md), "source_links", priority=0)
        md.postprocessors.register(MathPostprocessor(md), "mathml", priority=0)
