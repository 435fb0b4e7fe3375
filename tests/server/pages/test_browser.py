"""The main paths, in real Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support import samples
from tests.support.samples import RECORDING, about, key, plant


def press(page, name):
    page.get_by_role("button", name=name, exact=True).or_(page.get_by_role("link", name=name, exact=True)).first.click()


@pytest.mark.slow
def test_add_a_directory_search_as_you_type_and_read_an_entry(open_page, clean):
    page = open_page("/add")
    page.get_by_label("Path").fill(str(clean / "8a"))
    press(page, "Add directory")
    expect(page.get_by_role("alert")).to_contain_text("one shard of a cache")
    page.get_by_label("Path").fill(str(clean))
    press(page, "Add directory")
    expect(page.locator(".figures")).to_contain_text("not recorded")
    press(page, "Entries")
    expect(page.locator("#total")).to_have_text("25 entries")
    page.keyboard.press("/")
    page.keyboard.type("売上")
    expect(page.locator("#total")).to_have_text("1 entry")
    expect(page.locator("mark")).to_have_text("売上")
    expect(page.locator("#q")).to_be_focused()
    page.locator("a.preview").click()
    expect(page.locator("#reply")).to_contain_text(about("CJK and emoji")["text"])
    page.go_back()
    expect(page.locator("#q")).to_have_value("売上")
    expect(page.locator("#total")).to_have_text("1 entry")


@pytest.mark.slow
def test_facets_and_sorting_combine_with_search_and_live_in_the_url(open_page, served):
    page = open_page(f"{served.url}/entries")
    page.locator(".facets").get_by_role("link", name="legacy 3").click()
    expect(page.locator("#total")).to_have_text("3 entries")
    press(page, "Size")
    expect(page.locator("a.preview").first).to_contain_text("Café revenue")
    page.locator("#q").fill("e")
    expect(page.locator("#total")).to_have_text("1 entry")
    page.reload()
    assert page.url.endswith("?q=e&key_kind=legacy&sort=size")
    expect(page.locator("a.preview")).to_have_text("Eleven.")


@pytest.mark.slow
def test_previous_and_next_follow_the_list(open_page, served):
    page = open_page(f"{served.url}/entries?q=saved")
    page.locator("a.preview").first.click()
    expect(page.locator("#reply")).to_contain_text("bzip2")
    expect(page.locator("#previous")).to_have_count(0)
    page.keyboard.press("j")
    expect(page.locator("#reply")).to_contain_text("with xz")


@pytest.mark.slow
def test_a_reply_stays_text_in_every_view(open_page, served):
    hidden = "".join(chr(0xE0000 + ord(letter)) for letter in "<b>")
    text = (
        f"# Title\n\n{about('markup stays text')['text']} [a](javascript:alert(3)) &#x202e;{hidden}\n\n|n|\n|-:|\n|1|"
    )
    page = open_page(served.entry(plant(served.root, key(1), text)))
    expect(page.locator("#reply")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator(".unseen")).to_have_text("hidden: <b>")
    press(page, "Markdown")
    expect(page.locator(".markdown h1")).to_have_text("Title")
    expect(page.locator(".markdown")).to_contain_text("⟦U+202E⟧⟦hidden: <b>⟧")
    expect(page.locator("#reply :is(script, img, b), .markdown a[href]")).to_have_count(0)
    page.goto(served.entry(plant(served.root, key(2), '{"a":"<i>","a":1.50,"b":[]}')))
    assert page.locator(".json").inner_text().strip() == '{\n  "a": "<i>",\n  "a": 1.50,\n  "b": []\n}'


@pytest.mark.parametrize("javascript", [True, False])
@pytest.mark.slow
def test_freeze_clear_and_undo(open_page, served, javascript):
    before, page = samples.entry_files(served.root), open_page(served.url, java_script_enabled=javascript)
    press(page, "Freeze")
    expect(page.locator("#digest")).to_have_text(served.api.get(f"{served.url}/audit").json()["digest"])
    press(page, "Unfreeze")
    press(page, "Clear…")
    press(page, "Clear 25 entries")
    expect(page.get_by_role("status")).to_contain_text("Moved 25 entries to the trash")
    assert samples.entry_files(served.root) == {}
    press(page, "Undo")
    expect(page.get_by_role("status")).to_contain_text("Restored 25 entries")
    assert samples.entry_files(served.root) == before
    press(page, "Log")
    expect(page.locator("tbody tr", has_text=served.name).locator("b")).to_have_text(
        ["restored", "cleared", "unfroze", "froze", "added"]
    )


@pytest.mark.parametrize("javascript", [True, False])
@pytest.mark.slow
def test_remove_a_selection_and_then_all_that_match(open_page, served, javascript):
    page = open_page(f"{served.url}/entries", java_script_enabled=javascript)
    page.locator("#q").fill("saved")
    page.keyboard.press("Enter")
    expect(page.locator("#total")).to_have_text("4 entries")
    page.locator("[name=key]").first.check()
    press(page, "Remove selected")
    expect(page.locator("#total")).to_have_text("3 entries")
    press(page, "Remove all that match…")
    press(page, "Remove 3 entries")
    expect(page.locator("#total")).to_have_text("21 entries")


@pytest.mark.slow
def test_activity_and_drift_appear_without_a_reload(open_page, served):
    served.api.patch(served.url, json={"frozen": True})
    page = open_page(served.url)
    served.api.get(served.entry(about("legacy key, old shape")["key"]))
    expect(page.locator("#activity")).to_contain_text("legacy hit")
    plant(served.root, key(1))
    expect(page.locator("#drift")).to_contain_text(f"1 added: {key(1)[:2]}/{key(1)[:8]}")


@pytest.mark.slow
def test_upload_audit_tick_and_trust(open_page, server, suspect, tmp_path):
    page = open_page("/add")
    page.get_by_label("Zip or tar").set_input_files(shutil.make_archive(tmp_path / "sent", "zip", tmp_path, "suspect"))
    press(page, "Upload and audit")
    expect(page.locator("#verdict")).to_have_text("Unsafe")
    for box in page.locator("#code [name=key]").all():
        box.check()
    press(page, "Move what is ticked out of the cache")
    expect(page.locator("#code")).to_have_count(0)
    api, sound = server.api(), f"/caches/sent/entries/{about('sound')['key']}"
    assert api.get(sound).status_code == 403
    press(page, "Trust it anyway")
    expect(page.get_by_role("status")).to_contain_text("Trusted sent")
    assert api.get(sound).status_code == 200
    page.locator("#truncated").get_by_role("link", name="Show in Entries").click()
    expect(page.locator("#total")).to_have_text("2 entries")


@pytest.mark.slow
def test_attach_a_recording_and_export_what_it_contradicts(open_page, served):
    page = open_page(f"{served.url}/audit")
    page.get_by_label("Recording").set_input_files(RECORDING)
    press(page, "Attach")
    expect(page.locator(".verdict")).to_contain_text("vouches for 6 entries")
    page.locator("#differs-from-recording").get_by_role("link", name="Show in Entries").click()
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        press(page, "JSON Lines")
    assert json.loads(download.value.path().read_text())["key"] == about("CJK and emoji")["key"]


@pytest.mark.slow
def test_compare_marks_the_differences(open_page, served, empty):
    plant(empty.root, about("current shape")["key"], "Nine is prime.")
    page = open_page("/compare")
    page.get_by_label("First cache").select_option(served.name)
    page.get_by_label("Second cache").select_option(empty.name)
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("del, ins")).to_have_text(["Seven", "gpt-4o-mini", "stop", "Nine", "unknown", "unknown"])
    page.get_by_role("link", name=f"Only in {served.name} 24").click()
    expect(page.locator(".one-side")).to_have_count(20)


@pytest.mark.slow
def test_paste_a_request_to_see_its_keys(open_page, served):
    page = open_page(f"{served.url}/keys")
    press(page, "Show keys")
    expect(page.locator("#key")).to_have_text(about("current shape")["key"])
    expect(page.locator("#answer")).to_contain_text("Seven is prime.")
    page.locator("textarea").fill(page.locator("textarea").input_value().replace("prime", "colour"))
    press(page, "Show keys")
    expect(page.locator("#answer")).to_contain_text("would miss")
    assert served.stats("hit_rate") is None


@pytest.mark.slow
def test_make_a_token_sign_in_with_it_and_revoke_it(open_page, served):
    page, name = open_page("/tokens"), f"guest-{served.name}"
    page.get_by_label("Name a person").fill(name)
    press(page, "Create token")
    token = page.locator("#secret").inner_text()
    guest = open_page()
    press(guest, "Sign out")
    guest.get_by_label("Token").fill(token)
    press(guest, "Sign in")
    expect(guest.locator(".who")).to_contain_text(f"{name} · read")
    page.locator("tr", has_text=name).get_by_role("link", name="Revoke…").click()
    press(page, "Revoke")
    expect(guest).to_have_url(re.compile("/signin"))


@pytest.mark.slow
def test_no_page_is_wider_than_a_phone(open_page, serve, suspect):
    plant(suspect, key(1), "x" * 500, model="m" * 300)
    served = serve(suspect)
    served.api.get(served.entry(key(1)))
    page = open_page(viewport={"width": 400, "height": 800})
    inside = [
        served.url + tab for tab in ("", "/entries", f"/entries/{key(1)}", "/audit", "/keys", "/manage", "/clear")
    ]
    for path in ("/", "/add", "/tokens", "/log", f"/compare?a={served.name}&b={served.name}", *inside):
        assert page.goto(path).status == 200
        assert page.locator("html").evaluate("html => html.scrollWidth") <= 400, path


@pytest.mark.slow
def test_the_api_page_and_the_html_report_need_nothing_from_outside(open_page, server, suspect, tmp_path):
    page = open_page("/api/v1/docs")
    expect(page.get_by_text("Look Up Batch")).to_be_visible()
    server.cli("audit", suspect, "--html", tmp_path / "r.html", status=1)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator(".verdict")).to_have_css("border-left-width", "4px")


@pytest.mark.slow
def test_the_list_of_entries_is_live(open_page, served):
    page = open_page(f"{served.url}/entries")
    plant(served.root, key(1))
    expect(page.locator("#total")).to_have_text("26 entries")


@pytest.mark.slow
def test_a_page_listens_from_the_moment_it_shows(open_page, served):
    page = open_page()
    page.clock.install(time=0)
    page.goto(served.url)
    page.clock.pause_at(3600)
    press(page, "Entries")
    page.locator("#q").fill("saved")
    page.clock.resume()
    expect(page.locator("#total")).to_have_text("4 entries")


@pytest.mark.slow
def test_a_search_typed_before_the_scripts_arrive_is_run(open_page, served):
    page, held = open_page(), []
    page.route("**/htmx*.js", lambda route: held.append(route))
    page.goto(f"{served.url}/entries", wait_until="commit")
    page.locator("#q").fill("saved")
    held.pop().continue_()
    expect(page.locator("#total")).to_have_text("4 entries")


@pytest.mark.slow
def test_a_late_answer_for_a_page_that_was_left_changes_nothing(open_page, served):
    page, held = open_page(f"{served.url}/entries"), []
    page.route("**/entries?q=saved*", lambda route: held.append(route))
    page.locator("#search").evaluate("""form => {
        window.answered = new Promise(done => form.addEventListener("htmx:xhr:loadend", () => setTimeout(done)));
    }""")
    with page.expect_request("**/entries?q=saved*"):
        page.locator("#q").fill("saved")
    press(page, "Keys")
    expect(page.locator("textarea")).to_be_visible()
    title = page.title()
    held.pop().continue_()
    page.evaluate("window.answered")
    assert page.evaluate("[location.pathname, document.title]") == [f"{served.url}/keys", title]


@pytest.mark.slow
def test_ticking_all_exports_the_page(open_page, served):
    page = open_page(f"{served.url}/entries?key_kind=legacy")
    page.get_by_label("Select all on this page").check()
    page.locator("[name=key]").first.uncheck()
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        press(page, "JSON Lines")
    assert len(download.value.path().read_text().splitlines()) == 2


@pytest.mark.slow
def test_the_view_the_place_and_the_focus_are_kept(open_page, empty):
    for number in range(60):
        plant(empty.root, key(number), f"# Title {number}\n" + "long " * 12_000 * (number == 8), created=1e9 + number)
    page = open_page(f"{empty.url}/entries")
    expect(page.locator("#total")).to_have_text("60 entries")
    press(page, "Next →")
    page.get_by_role("link", name="Title 9", exact=False).click()
    press(page, "Markdown")
    expect(page.locator(".markdown h1")).to_have_text("Title 9")
    page.keyboard.press("j")
    expect(page.locator(".markdown h1")).to_have_text("Title 8")
    page.locator("#back").click()
    expect(page.locator("a.preview")).to_have_count(10)
    page.locator("a.preview").last.focus()
    plant(empty.root, key("new"), created=2e9)
    expect(page.locator("#total")).to_have_text("61 entries")
    expect(page.locator("a.preview").last).to_be_focused()


@pytest.mark.slow
def test_keys_keeps_the_pasted_request_on_the_way_back(open_page, served):
    page = open_page(f"{served.url}/keys")
    page.locator("textarea").fill('POST https://host.example/v1/embeddings\n\n{"input": "größer"}')
    press(page, "Entries")
    expect(page.locator("#total")).to_be_visible()
    page.go_back()
    expect(page.locator("textarea")).to_have_value(re.compile("größer"))


@pytest.mark.slow
def test_the_tokens_table_fits_a_narrow_screen(open_page, served):
    served.server.token(name="a" * 60, caches=[served.name])
    page = open_page("/tokens", viewport={"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
