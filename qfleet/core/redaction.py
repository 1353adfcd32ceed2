"""Removal of credentials from settings and text that are printed or published."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "***"

_CREDENTIAL_NAME = re.compile(
    r"(password|passwd|passphrase|(^|[^a-z])(pass|pwd|auth)|secret|token|credentials?|authorization|cookie"
    r"|(api|access|secret|private|licen[cs]e|auth|account|client)[-_]?key)$"
)
_RANDOM_STRING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{20,}")
# User information extends to the last `@`: an unescaped password can contain `/`, `#`, `?` or `@`.
_URL_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:]*:\S*|[^\s/]+)(?=@)")
_URL_PARAMETER = re.compile(r"([?&;][\w-]*(?:password|secret|token|key|signature|sig)=)([^&\s]+)", re.I)
_MIN_SEARCH_LENGTH = 6
"""A shorter credential is not searched for in free text, where it would match ordinary words and numbers."""


def _is_credential(key: str, value: object) -> bool:
    """Return whether `value` is a credential, judged by the last word of `key` and the type of `value`."""
    key = key.lower()
    if isinstance(value, str):
        is_random_key = key.endswith("key") and _RANDOM_STRING.fullmatch(value)
        return bool(value and (_CREDENTIAL_NAME.search(key) or is_random_key))
    # `secret: 3` and `reward_per_token: 1` are env arguments, but YAML parses a numeric password as int.
    return type(value) is int and len(str(value)) >= _MIN_SEARCH_LENGTH and bool(_CREDENTIAL_NAME.search(key))


def _redact_urls(text: str) -> str:
    return _URL_PARAMETER.sub(rf"\1{REDACTED}", _URL_USER_INFO.sub(REDACTED, text))


def redact_values(value: Any, key: str = "") -> Any:
    """Return a copy of `value`, nested or dotted, with each credential replaced. `key` is its name."""
    if isinstance(value, Mapping):
        return {name: redact_values(item, _join_key(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, key) for item in value]
    if _is_credential(key, value):
        return REDACTED
    return _redact_urls(value) if isinstance(value, str) else value


def _join_key(parent_key: str, name: object) -> str:
    """Return the key that classifies an item. Every item under a key like `credentials` is a credential."""
    return parent_key if _CREDENTIAL_NAME.search(parent_key.lower()) else str(name)


def _find_credentials(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _find_credentials(item, _join_key(key, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_credentials(item, key)
    elif _is_credential(key, value):
        yield str(value)
    elif isinstance(value, str):
        passwords = [user_info.split(":", 1)[-1] for user_info in _URL_USER_INFO.findall(value)]
        for credential in (*passwords, *(parameter for _, parameter in _URL_PARAMETER.findall(value))):
            yield from (credential, unquote(credential))


def redact_text(text: str, settings: Mapping[str, Any]) -> str:
    """Return `text`, such as a traceback, without the credentials in `settings` or in any URL."""
    for credential in sorted(set(_find_credentials(settings)), key=len, reverse=True):
        if len(credential) >= _MIN_SEARCH_LENGTH:
            text = text.replace(credential, REDACTED)
    return _redact_urls(text)
