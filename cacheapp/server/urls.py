"""Every route."""

from django.urls import path

from cacheapp.server.api import monitoring
from cacheapp.server.api.root import api
from cacheapp.server.pages import (
    actions,
    admin,
    audit,
    cache,
    compare,
    entry,
    entry_list,
    errors,
    imports,
    keys,
    overview,
    removal,
    retention,
    runs,
    signin,
)

urlpatterns = [
    path("api/v1/", api.urls),
    path("healthz", monitoring.health),
    path("metrics", monitoring.metrics),
    path("", overview.overview, name="overview"),
    path("add", overview.add, name="add"),
    path("upload", overview.upload, name="upload"),
    path("caches/<name>", cache.summary, name="cache"),
    path("caches/<name>/entries", entry_list.listing, name="entries"),
    path("caches/<name>/entries/<key>", entry.detail, name="entry"),
    path("caches/<name>/entries/<key>/draws", entry.draws, name="draws"),
    path("caches/<name>/entries/<key>/media/<id>", entry.media, name="media"),
    path("caches/<name>/runs", runs.listing, name="runs"),
    path("caches/<name>/runs/<run>", runs.detail, name="run"),
    path("caches/<name>/runs/<run>/causes", runs.run_causes, name="causes"),
    path("caches/<name>/runs/<run>/publish", runs.publish, name="publish"),
    path("caches/<name>/runs/<run>/delete", runs.delete, name="delete-run"),
    path("caches/<name>/misses/<key>", runs.one_miss, name="miss"),
    path("caches/<name>/export", entry_list.export, name="export"),
    path("caches/<name>/audit", audit.report, name="audit"),
    path("caches/<name>/findings", audit.act, name="findings"),
    path("caches/<name>/aside/<int:file>/delete", audit.delete_aside, name="delete-aside"),
    path("caches/<name>/keys", keys.calculator, name="keys"),
    path("caches/<name>/manage", cache.manage, name="manage"),
    path("caches/<name>/remove", removal.remove, name="remove"),
    path("caches/<name>/clear", removal.clear, name="clear"),
    path("caches/<name>/prune", removal.prune_entries, name="prune"),
    path("caches/<name>/limit", retention.limit, name="limit"),
    path("caches/<name>/runs/<run>/pin", retention.pin, name="pin"),
    path("caches/<name>/import", imports.import_entries, name="import"),
    path("caches/<name>/restore", removal.restore, name="restore"),
    path("caches/<name>/empty-trash", removal.empty_trash, name="empty-trash"),
    path("caches/<name>/freeze", actions.freeze, name="freeze"),
    path("caches/<name>/unfreeze", actions.unfreeze, name="unfreeze"),
    path("caches/<name>/trust", actions.trust, name="trust"),
    path("caches/<name>/distrust", actions.distrust, name="distrust"),
    path("caches/<name>/keep-prompts", actions.keep_prompts, name="keep-prompts"),
    path("caches/<name>/jobs/<int:job>", actions.stop_job, name="job"),
    path("caches/<name>/unregister", actions.unregister, name="unregister"),
    path("caches/<name>/attach", audit.attach, name="attach"),
    path("caches/<name>/detach", audit.detach, name="detach"),
    path("compare", compare.side_by_side, name="compare"),
    path("tokens", admin.token_list, name="tokens"),
    path("tokens/revoke", admin.revoke, name="revoke"),
    path("prices", admin.prices, name="prices"),
    path("log", admin.event_log, name="log"),
    path("signin", signin.sign_in, name="signin"),
    path("signout", signin.sign_out, name="signout"),
]

handler400 = errors.bad_request
handler404 = errors.not_found
handler500 = errors.server_error
