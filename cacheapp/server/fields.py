"""A model field that is the same on SQLite and PostgreSQL."""

import json
from typing import Any

from django.db import models


class JsonText(models.Field):
    """JSON kept as text. PostgreSQL's own type reorders fields, and refuses some characters that replies hold."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value)

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        return None if value is None else json.loads(value)
