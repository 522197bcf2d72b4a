"""Removing headers, signatures and quotations from newsgroup posts and emails."""

import re
from collections.abc import Collection

QUOTED_LINE = re.compile(r"^(?:[ \t]*[>|].*|In article .*|.*(?:writes|wrote):[ \t]*)$\n?", re.M)
SIGNATURE_SEPARATOR = re.compile(r"^[ \t]*-{2,}[ \t]*$", re.M)


def strip_post(post: str, parts: Collection[str]) -> str:
    """Return `post` without the `parts` named: "headers", "footers" or "quotes"."""
    if "headers" in parts:
        post = post.partition("\n\n")[2]
    if "footers" in parts and (matches := list(SIGNATURE_SEPARATOR.finditer(post))):
        # A boxed signature also ends with a separator, so cut at the last one followed by text.
        openings = [match for match in matches if post[match.end() :].strip()] or matches
        post = post[: openings[-1].start()]
    if "quotes" in parts:
        post = QUOTED_LINE.sub("", post)
    return post
