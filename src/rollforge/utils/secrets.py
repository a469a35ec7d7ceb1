"""Detects and redacts secrets in settings and in text, so that they are never stored or printed."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from rollforge.utils.text import normalize_name

HIDDEN = "(hidden)"
FINGERPRINT_PREFIX = "secret:"

# These settings name columns, or are text for the model, which every episode records. They are stored verbatim.
_VERBATIM_SETTINGS = ("columns", "system_prompt", "prompt_template", "chat_template", "stop")
_MIN_SECRET_LENGTH = 4  # a shorter value would match unrelated parts of a message
_MIN_UNDELIMITED_LENGTH = 8  # a shorter value is redacted only as a whole word
_PLACEHOLDER = re.compile(r"none|null|empty|dummy|unused|test|true|false|secret|password|token", re.IGNORECASE)

# Names are matched in snake case.
_SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:key|pass|pw|pwd|auth|oauth|cred|pat|sig|signature|jwt|bearer|session_?id|webhook(?:_url)?"
    r"|pin|t?otp|sas|(?:access|auth)_code)"
    r"|(?:api|app|secret|private|access|auth|admin|master|licen[cs]e|signing|encryption|ssh|openai|anthropic)key"
    r"|secret|password|passwd|passphrase|passcode|credential|authorization|authentication|cookie|token)"
    r"(?:s(?<!tokens))?(?:_?(?:\d+|value|header|string|json|b64|base64)|_(?:prod|production|staging|dev|backup))?$"
    r"|(?:^|_)(?:api|access|auth|bearer|refresh)_tokens$"
    r"|(?:^secret|(?:^|_)(?:password|passwd|api_?key|(?:access|auth)_token))_"
    r"(?!.*(?:env|var|file|path|length|name|id|url)$)"
)
_PUBLIC_NAME = re.compile(
    r"(?:^|_)(?:(?:answer|question|prompt|input|output|label|target|text|id|sort|group|cache|primary|foreign|column"
    r"|field|obs|observation|action|reward|score|metric|solution|response|public|tls)_keys?"
    r"|(?:first|second|single|multi|must|to|forward|backward)_pass|(?:function|method|type)_signature)$"
)
# Like the key in `api_key_env`, these only authenticate a caller, so a run may resume with another value.
_API_CREDENTIAL_NAME = re.compile(
    r"(?:(?:api|access)_?key|client_secret|authorization|(?:api|access|auth|bearer|refresh|session|hf)_?token)$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[\w*\]|\W*")

# In free text, `key=` and `token:` are usually code or prose, so only unambiguous names count.
_TEXT_NAME = (
    r"(?:password|passwd|passphrase|pwd|credentials?|(?:api|access|account|private|secret|subscription)[_-]?key"
    r"|(?<=[a-z][_-])secret|(?:api|access|auth|bearer|private|refresh|session|hf|github)[_-]?token)"
)
_QUOTED_VALUE = r"""(?P<quote>\\?["'])(?P<secret>[^\n]{1,4096}?)(?<!\\)(?P=quote)"""
_HEADER_NAME = r"(?:authorization|cookie)"
# Each pattern captures `secret`, and may capture `name`. Repetitions are bounded, so that matching takes linear time.
_URL_PATTERNS = (
    r"""://[^\s/:"'\[]{0,256}:(?!\d{1,5}[/?#,])(?P<secret>[^\s"]{1,512})@""",
    r"""https?://(?P<secret>[^\s/:@"'?#]{1,512})@""",
    r"""(?<![^\s"'=])(?!hf:|mailto:|\d)[\w.-]{1,64}:(?P<secret>[^\s/@"']{1,256})@(?!sha256:)(?:[a-z]|\d+\.\d+\.)""",
    r"""[?&](?P<name>[\w.-]{1,64})=(?P<secret>[^\s&#"'<>]+)""",
    r"(?:hooks\.slack\.com/\w{1,16}/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)(?P<secret>[\w:/-]+)",
)
_TEXT_PATTERNS = (
    *_URL_PATTERNS,
    rf"""(?:{_TEXT_NAME}|{_HEADER_NAME})(?:\\?["'],|\\?["']? ?[:=]) ?b?{_QUOTED_VALUE}""",
    rf"""{_TEXT_NAME}(?:=|: ?)(?!b?\\?["'])(?P<secret>[^\s;&"']+)""",
    rf"""{_HEADER_NAME}(?:=|: ?)(?!b?\\?["'])(?P<secret>[^\r\n"']+)""",
    r"""\b(?P<name>x-[\w-]{1,64}): ?(?P<secret>[^\s"']+)""",
    r"""--(?P<name>[\w-]{1,64})(?:=|["'], ["'])(?P<secret>[^\s"']+)""",
    r"""\bcurl\b[^\n]{0,512}?[ "'](?:-u|--user)(?:[ =]|["'], )?["']?[^\s:"']{0,256}:(?P<secret>[^\s"']+)""",
    r"""(?-i:\b(?:(?:mysql|mariadb)\w{0,8} [^\n]{0,512}?(?<= )-p|sshpass -p ?)["']?(?P<secret>[^\s"']+))""",
    r"""\bbearer (?P<secret>(?=[a-z]{0,64}[\d_-])[\w.~+/=-]{8,})""",
    r"(?-i:\b(?P<secret>(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AIza|nvapi-)[\w-]{16,}"
    r"|hf_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16}|eyJ[\w-]{8,512}\.eyJ[\w-]{8,4096}\.[\w-]+))",
    r"(?P<secret>-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]{0,32}-----)?)",
)
# A setting's value is not prose, so every secret name counts there: `token=...`, `--key ...` or embedded JSON.
_SETTING_PATTERNS = (
    *_TEXT_PATTERNS,
    rf"""(?<![\w-])(?P<name>[\w-]{{1,64}})(?:\\?["'] ?:|=) ?{_QUOTED_VALUE}""",
    r"""(?<![\w-])(?P<name>[\w-]{1,64})=(?P<secret>[^\s;&"']+)""",
    r"""(?<![\w-])--(?P<name>[\w-]{1,64}) ["']?(?!-)(?P<secret>[^\s"']+)""",
    r"""^(?P<name>[\w-]{1,64}): ?(?P<secret>[^\n]+)$""",
)

type _SecretVisitor = Callable[[str, Any], None]

_registered_secrets: set[str] = set()


def redact_secrets(text: str) -> str:
    """Return `text` with each secret replaced by `HIDDEN`.

    A secret is a registered value, the value of an environment variable with a secret name, or a match of a known
    form, such as a URL's password or an Authorization header.
    """
    for secret in sorted(_registered_secrets | _get_environment_secrets(), key=len, reverse=True):
        if len(secret) >= _MIN_UNDELIMITED_LENGTH:
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return _redact_patterns(text, _TEXT_PATTERNS, lambda secret: None)


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` with each secret, at any depth, replaced by `HIDDEN`."""
    return _redact_settings(settings, lambda path, secret: None)


def register_secrets[Value](value: Value) -> Value:
    """Register the secrets within `value` for redaction by `redact_secrets` in this process. Return `value`."""

    def register_detected_secret(path: str, secret: Any) -> None:
        if not (path.rpartition(".")[2] == "key" and re.fullmatch(r"[a-z_]{1,16}", str(secret))):
            register_secret(secret)

    _redact_value(value, "", register_detected_secret)
    return value


def register_secret(secret: object) -> None:
    """Register `secret`, or each of its items, for redaction by `redact_secrets` in this process."""
    if isinstance(secret, Mapping):
        secret = list(secret.values())
    if isinstance(secret, list | tuple):
        for item in secret:
            register_secret(item)
    elif isinstance(secret, str | int):
        text = str(secret).strip()
        credential = re.sub(r"(?i)^(?:bearer|basic|token) +", "", text)
        spellings = {text, credential, repr(text)[1:-1], json.dumps(text)[1:-1]}
        for spelling in spellings:
            if len(spelling) >= _MIN_SECRET_LENGTH and spelling not in HIDDEN and not _PLACEHOLDER.fullmatch(spelling):
                _registered_secrets.add(spelling)


def fingerprint_secrets(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each secret in the unredacted `settings`, under `FINGERPRINT_PREFIX` and its path.

    A hidden value such as `key` may affect results, and its digest tells two runs apart. API credentials, and values
    that are already hidden, have no digest.
    """
    secrets_by_path: dict[str, list[Any]] = {}
    _redact_settings(settings, lambda path, secret: secrets_by_path.setdefault(path, []).append(secret))
    return {
        FINGERPRINT_PREFIX + path: _compute_digest(path, json.dumps(secrets, default=str))
        for path, secrets in secrets_by_path.items()
        if not _API_CREDENTIAL_NAME.search(_to_snake_case(path))
    }


def find_hidden_path(value: object, path: str = "") -> str | None:
    """Return the key path of the first item within `value` that contains the `HIDDEN` placeholder, or None."""
    if isinstance(value, str):
        return path if HIDDEN in value else None
    if not isinstance(value, Mapping | list):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    paths = (find_hidden_path(item, _join_path(path, name)) for name, item in items)
    return next((item_path for item_path in paths if item_path is not None), None)


@lru_cache(maxsize=256)
def _compute_digest(path: str, secret: str) -> str:
    """Return the scrypt digest of `secret`, salted with `path`. scrypt makes brute-forcing a password slow."""
    return hashlib.scrypt(secret.encode(), salt=f"rollforge:{path}".encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _redact_settings(settings: Mapping[str, Any], visit: _SecretVisitor, parent_path: str = "") -> dict[str, Any]:
    return {
        name: value if name in _VERBATIM_SETTINGS else _redact_setting(value, _join_path(parent_path, name), visit)
        for name, value in settings.items()
    }


def _redact_setting(value: object, path: str, visit: _SecretVisitor) -> object:
    """Return a redacted copy of a setting's value.

    Outside JSON objects, a string is a path or a name such as `games.password:Env`, so only URL patterns apply.
    """
    if isinstance(value, str):
        return _redact_patterns(value, _URL_PATTERNS, lambda secret: visit(path, secret))
    if isinstance(value, Mapping) and re.fullmatch(r"env\.\d+", path):  # an entry of an environment mixture
        return _redact_settings(value, visit, path)
    if isinstance(value, list):
        return [_redact_setting(item, _join_path(path, index), visit) for index, item in enumerate(value)]
    return _redact_value(value, path, visit)


def _redact_value(value: object, path: str, visit: _SecretVisitor) -> object:
    """Return a redacted copy of `value`, and call `visit(path, secret)` for each secret in it."""
    if isinstance(value, str):
        return _redact_patterns(value, _SETTING_PATTERNS, lambda secret: visit(path, secret))
    if isinstance(value, Mapping):
        names = {key: key for key in value}
        if "value" in value and (name_key := next((key for key in ("name", "key") if key in value), None)):
            names[name_key] = "name"  # as in {"key": "Cookie", "value": "..."}
            names["value"] = value[name_key] if _is_secret(value[name_key], value["value"]) else "value"
        return {key: _redact_item(names[key], item, path, visit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_item(_get_item_name(value, index), item, path, visit) for index, item in enumerate(value)]
    return value


def _redact_item(name: object, value: object, parent_path: str, visit: _SecretVisitor) -> object:
    path = _join_path(parent_path, name)
    if not _is_secret(name, value):
        return _redact_value(value, path, visit)
    if find_hidden_path(value) is None:
        visit(path, value)
    return HIDDEN


def _get_item_name(items: list[Any] | tuple[Any, ...], index: int) -> object:
    """Return the secret name that precedes `items[index]`, as in ["--password", "..."], or else `index`.

    A header pair such as ["Cookie", "..."] has the same form.
    """
    previous = items[index - 1] if index else None
    is_name = isinstance(previous, str) and re.fullmatch(r"[\w-]+", previous) and _is_secret(previous, items[index])
    if isinstance(previous, str) and previous in ("-u", "--user") and ":" in str(items[index]):
        return "credentials"  # curl's USER:PASSWORD
    return previous if is_name and (len(items) == 2 or str(previous).startswith("--")) else index


def _join_path(parent_path: str, name: object) -> str:
    return f"{parent_path}.{name}" if parent_path else str(name)


def _is_secret(name: object, value: object) -> bool:
    """Return whether `value` is a secret under the key `name`.

    For example, `cost_per_token: 0.1` and `stop_token: </s>` are not secrets.
    """
    if value is None or isinstance(value, bool | float) or not _is_secret_name(str(name)):
        return False
    if str(name).lower().endswith("token"):
        return not isinstance(value, int) and not _SPECIAL_TOKEN.fullmatch(str(value))
    if isinstance(value, int):  # a PIN has at least four digits
        return len(str(value)) >= _MIN_SECRET_LENGTH
    return not isinstance(value, str | list | dict) or len(value) > 0


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    snake_case = _to_snake_case(name)
    return bool(_SECRET_NAME.search(snake_case)) and not _PUBLIC_NAME.search(snake_case)


def _to_snake_case(name: str) -> str:
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[.:]", "_", name)).strip("_")


def _get_environment_secrets() -> set[str]:
    values = (os.environ[name].strip() for name in os.environ if name != "PWD" and _is_secret_name(name))
    # GOOGLE_APPLICATION_CREDENTIALS and the like hold a path.
    return {value for value in values if len(value) >= _MIN_UNDELIMITED_LENGTH and not value.startswith("/")}


def _redact_patterns(text: str, patterns: tuple[str, ...], visit: Callable[[str], None]) -> str:
    """Replace the `secret` group of each match of `patterns` with HIDDEN, and call `visit` on each secret."""

    def replace_secret(match: re.Match[str]) -> str:
        name, secret = match.groupdict().get("name"), match["secret"]
        if secret.startswith(HIDDEN) or (name is not None and not _is_secret(name, secret)):
            return match[0]
        visit(secret)
        return text[match.start() : match.start("secret")] + HIDDEN + text[match.end("secret") : match.end()]

    for pattern in patterns:
        text = re.sub(pattern, replace_secret, text, flags=re.IGNORECASE)
    return text
