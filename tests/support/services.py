"""PostgreSQL and S3, where `.ci/services` has started them. Without them, their tests skip."""

import os
import uuid

import pytest

POSTGRES, S3 = os.environ.get("TEST_POSTGRES_URL"), os.environ.get("TEST_S3_ENDPOINT")

# Set for every test, so that no client looks for the user's credentials, or for a cloud's metadata service.
AWS = {
    "AWS_ENDPOINT_URL": S3 or "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_databases = {}


def new_prefix():
    if not S3:
        pytest.skip("needs an S3 server: run it through .ci/services")
    return f"s3://tests/{uuid.uuid4().hex}"


def sql(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def new_database():
    if not POSTGRES:
        pytest.skip("needs PostgreSQL: run it through .ci/services")
    name = f"test_{uuid.uuid4().hex}"
    sql(f"{POSTGRES}/postgres", f"CREATE DATABASE {name}")
    return f"{POSTGRES}/{name}"


def settings_for(home):
    """Where PostgreSQL runs, every test's server and commands use it: one database for each data directory."""
    if POSTGRES and str(home) not in _databases:
        _databases[str(home)] = new_database()
    return {"CACHEAPP_HOME": str(home)} | ({"CACHEAPP_DATABASE_URL": _databases[str(home)]} if POSTGRES else {})
