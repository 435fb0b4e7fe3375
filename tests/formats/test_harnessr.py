import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.reply import Entry, Reply, Usage
from cacheapp.formats import harnessr
from cacheapp.stores.directory import DirectoryStore
from tests.support import samples
from tests.support.programs import run_r

KEY = samples.key("a")
FILES = [(name, each) for name in ("clean", "suspect") for each in samples.expected(name) if "key" in each]
TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))
COUNT = st.none() | st.integers(0, 2**31 - 1)


@pytest.mark.parametrize(("sample", "file"), FILES, ids=[each["about"] for _, each in FILES])
def test_every_sample_reads_as_its_description_says(sample, file):
    found = DirectoryStore(str(samples.DATA / "harnessr" / sample)).lookup(file["key"])
    assert (found is not None) == file["served"]
    if found:
        reply = found.reply
        assert (reply.text, reply.model, found.created) == (file["text"], file["model"], file["created"])
        assert (reply.usage.input, reply.usage.output) == (file["input"], file["output"])
        assert reply.finish_reason == ("length" if "truncated" in file["findings"] else file["finish_reason"])


def test_we_write_the_very_bytes_that_r_wrote():
    file = samples.about("current shape")
    data = (samples.DATA / "harnessr/clean" / file["path"]).read_bytes()
    assert gzip.decompress(harnessr.encode(harnessr.decode(file["key"], data).entry)) == gzip.decompress(data)


@given(TEXT, st.none() | TEXT, COUNT, COUNT, st.none() | st.floats(0, 4e9), st.none() | TEXT | st.lists(TEXT))
def test_round_trip(text, label, count, other_count, created, prompt):
    usage = Usage(count, other_count, other_count, count, label)
    entry = Entry(KEY, Reply(text, label, "stop", usage, status=count, fingerprint=label), created, prompt, label)
    assert harnessr.decode(KEY, harnessr.encode(entry)).entry == entry


@pytest.mark.parametrize("text", ["a\0b", "\ud83d"])
def test_text_that_r_could_not_read_is_refused(text):
    with pytest.raises(BadInput):
        harnessr.encode(Entry(KEY, Reply(text)))


def test_r_accepts_what_we_write(tmp_path):
    text = "NA 売上 é 👩‍💻\r\n"
    reply = Reply(text, "m", usage=Usage(12, None, 3), raw=samples.chat_raw({"content": text}))
    DirectoryStore(str(tmp_path)).put(Entry(KEY, reply, 1_700_000_000.5, [{"role": "user", "content": "?"}], "ci"))
    printed = run_r(
        """
        options(warn = 2)
        x <- readRDS(args[1])
        plain <- function(v) !isS4(v) && (is.null(v) || is.atomic(v) || (is.list(v) && all(vapply(v, plain, NA))))
        stopifnot(plain(x), identical(x$format, 1L), inherits(x$result, "gr_result"), isTRUE(x$result$ok),
                  inherits(x$created, "POSIXct"), Encoding(x$result$text) == "UTF-8", is.null(x$result$error),
                  identical(x$result$usage$input, 12L), identical(x$result$usage$output, NA_integer_),
                  identical(x$result$response_id, NA_character_), identical(x$result$cached, FALSE))
        cat(x$key, sprintf("%.1f", as.numeric(x$created)), x$stored_by, utf8ToInt(x$result$text))
        """,
        samples.path_of(tmp_path, KEY),
    )
    assert printed.split() == [KEY, "1700000000.5", "ci", *(str(ord(character)) for character in text)]


R_CHANGES = {
    "x$more <- list(1:1e5, as.numeric(1:9), 2i, as.raw(1:3), factor('a'), Sys.Date(), matrix(1:4, 2))": "42",
    "x$result$text <- as.character(1e5)": "1e+05",
    "x$result$text <- .Internal(wrap_meta('wrapped', 0L, 0L))": "wrapped",
    "x$result <- structure(c(x$result, text = 'second'), class = c('other', 'gr_result'))": "42",
    "x$result$text <- `Encoding<-`('\\x80', 'latin1')": "€",
    "x$result$text <- NA_character_": "",
    "x$more <- Reduce(function(a, b) list(a), 1:15, 1)": "42",
    "x$more <- Reduce(function(a, b) list(a), 1:16, 1)": "too-large",
    "x$more <- asS4(1)": "code",
    "x$more <- pairlist(1)": "code",
    "x$more <- expression(1)": "code",
    "x$more <- globalenv()": "code",
    "x$more <- y ~ z": "code",
    "x$result$text <- c('a', 'b')": "wrong-shape",
    "names(x)[1] <- 'formatted'": "wrong-shape",
}


def test_other_files_that_r_writes(tmp_path):
    template = (
        "x <- list(format = 1L, key = 'k', result = structure(list(ok = TRUE, text = '42'), class = 'gr_result'))"
    )
    script = [f"{template}; {change}; saveRDS(x, file.path(args[1], {n}))" for n, change in enumerate(R_CHANGES)]
    run_r("\n".join(script), tmp_path)

    def outcome(number):
        try:
            return harnessr.decode(KEY, (tmp_path / str(number)).read_bytes()).entry.reply.text
        except Unusable as error:
            return error.code

    assert {change: outcome(number) for number, change in enumerate(R_CHANGES)} == R_CHANGES
