"""Stops a chat template's clock, which would give other tokens on each day."""

import json
import string
from datetime import date

_CLOCK = "strftime_now"
_CODES = [
    flag + letter
    for flag in ("", "-", "_", "^")
    for letter in string.ascii_letters.replace("s", "")  # %s depends on the time zone
]
# transformers lets no function into a template, so a macro hides its own. The newline is trimmed.
_MACRO = """\
{%- macro strftime_now(format) %}
  {%- set values = VALUES %}
  {%- for stretch in format.split('%%') %}
    {{- '' if loop.first else '%' }}
    {%- for piece in stretch.split('%') %}
      {%- set size = 0 if loop.first else 2 if piece[:2] in values else 1 %}
      {{- values.get(piece[:size], '%' ~ piece[:size]) if size else '' }}{{ piece[size:] }}
    {%- endfor %}
  {%- endfor %}
{%- endmacro %}
"""


def reads_the_clock(template: str) -> bool:
    return _CLOCK in template


def with_fixed_date(template: str, today: date) -> str:
    if not reads_the_clock(template):
        return template
    values = {code: today.strftime("%" + code) for code in _CODES}
    return _MACRO.replace("VALUES", json.dumps(values)) + template
