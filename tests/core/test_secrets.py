import json
import shlex

import pytest

from cacheapp.core import secrets
from cacheapp.core.secrets import Blanker, blank_command

RANDOM = "q7Zk2Lm9Xv4Rt8Bn3Wc6Yh1D"


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("curl -u name:tulip", "curl -u name:****"),
        ("curl -su name:tulip -uname:rose", "curl -su name:**** -uname:****"),
        (
            "eval --password '$E7x' --db-pass 48213 --api-key -k8Lm7",
            "eval --password **** --db-pass **** --api-key ****",
        ),
        ("curl --user=name:tulip", "curl --user=name:****"),
        ("eval --auth tulip --accessToken tulip --db-pass tulip", "eval --auth **** --accessToken **** --db-pass ****"),
        ("eval --hf_token=tulip --token tulip", "eval --hf_token=**** --token ****"),
        ("curl -H 'Cookie: a=tulip; b=rose'", "curl -H 'Cookie: ****'"),
        ("curl -H 'Authorization: Bearer tulip'", "curl -H 'Authorization: Bearer ****'"),
        ("eval model=m,api_key=tulip,n=1", "eval model=m,api_key=****,n=1"),
        ("sh -c 'eval --password tulip -u me:rose --n 1'", "sh -c 'eval --password **** -u me:**** --n 1'"),
        ("eval https://me:tulip@host/?code=a1b2c3d4", "eval https://me:****@host/?code=****"),
        (f"eval --wandb-key {RANDOM}", "eval --wandb-key ****"),
        ("eval opaque-Value-8x7q2k", "eval ****"),
    ],
)
def test_a_commands_secrets_are_blanked(monkeypatch, typed, recorded):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "opaque-Value-8x7q2k")
    assert blank_command(shlex.split(typed)) == blank_command(shlex.split(recorded)) == shlex.split(recorded)


@pytest.mark.parametrize(
    "typed",
    [
        "eval --max-token 50 --text-key question --answer-key final_answer_2 --key id",
        "eval --max-tokens 9 --eos_token </s> --sort-key id max_tokens=9 --tokenizer gpt2",
        "eval --auth none --pass 5 --first-pass greedy --api-key-env MY_KEY --use-auth true",
        "eval --judge-pass strict --split-key test_set_v2_final_2024 --password --verbose --api-key -v",
        "sh -c 'eval --password $PASSWORD'",
        "eval -gpu cuda:0 -url=http://localhost:8000/v1",
        "python -u app:main https://example.org/data?code=en ssh://git@host/repo",
    ],
)
def test_options_that_only_sound_secret_stay(typed):
    assert blank_command(shlex.split(typed)) == shlex.split(typed)


@pytest.mark.parametrize(
    "text",
    [
        f"sk-proj-{RANDOM * 2}",
        f"postgres://app:{RANDOM}@db.lab.edu/db",
        rf"postgres:\/\/app:{RANDOM}@db.lab.edu\/db",
        f"https://lab.blob.core.windows.net/a.png?sv=1&sig={RANDOM}%3D",
        f'{{"authorization": "{RANDOM}"}}',
    ],
)
def test_a_secret_in_any_text_is_found_and_blanked_and_json_stays_json(text):
    blanked = json.loads(Blanker().text(json.dumps([f"Use\n{text} now"])))[0]
    assert (RANDOM in blanked, blanked.endswith(" now"), RANDOM in secrets.mask(text)) == (False, True, False)


@pytest.mark.parametrize(
    "text",
    [
        "postgres://user:password@localhost/db, mysql://root:mypassword123@db/app, redis://:${PASS}@host",
        "https://api.example.org/v1?key=YOUR_API_KEY_HERE&code=en",
        "Authorization: Bearer YOUR_ACCESS_TOKEN_HERE",
    ],
)
def test_an_example_in_a_reply_is_no_secret(text):
    assert list(secrets.find(text)) == []


def test_only_a_variable_whose_value_fits_is_a_secret(monkeypatch):
    dummies = {
        "A_API_KEY": "lm-studio",
        "DB_PASSWORD": "postgres",
        "MAX_TOKENS": "4096",
        "PROMPT_CACHE_KEY": RANDOM[::-1],
    }
    for name, value in {**dummies, "MISTRAL_API_KEY": RANDOM, "DB_URL": "postgres://app:x9Kq2mZ7@h/d"}.items():
        monkeypatch.setenv(name, value)
    kept = " ".join(dummies.values())
    assert Blanker().text(f"{kept} {RANDOM} x9Kq2mZ7") == f"{kept} [redacted] [redacted]"


def test_a_password_of_plain_letters_is_a_secret_in_the_reply_to_the_request_that_had_it():
    (blanker := Blanker()).text(url := "postgres://app:tulipgarden@db.lab.edu/x")
    assert [bool(blanker.repeated_in(text)) for text in (f"Use {url}.", "A tulipgarden.")] == [True, False]
