"""The counters of `gpuctl metrics`, and the dashboard and the alert rules in a real Prometheus."""

import json
import re
import shutil
import socket
import sys
import time
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from harness import CUDA_JOB, ROOT, delete_folder, wait_until
from prometheus_client.parser import text_string_to_metric_families

ALERTS = ROOT / "monitoring/alerts.yml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus and its promtool")
# It runs in a sandbox, and answers each scrape with the output of `gpuctl metrics`, after a new job.
EXPORTER = """
import http.server, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        subprocess.run(["gpurun", "-w", "-n", 'a "b" \\\\c', "true"], check=True)
        text = subprocess.check_output(["gpuctl", "metrics"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text)

job = subprocess.Popen(["gpurun", *sys.argv[1:]], stdout=subprocess.PIPE)
job.stdout.readline()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def samples(box, name):
    families = text_string_to_metric_families(box.run("gpuctl", "metrics").stdout)
    found = (sample for family in families for sample in family.samples if sample.name == f"gpurun_{name}")
    return {sample.labels.get("outcome") or sample.labels.get("le"): sample.value for sample in found}


def test_counters_follow_a_running_job_never_fall_and_count_it_once(two):
    env = two.patched("import gpurun.keeper.running as running; running._COUNT_INTERVAL = 0")
    job = two.spawn("gpurun", "-g", "2", *CUDA_JOB, "16", "busy", env=env)
    job.line()
    held = [0.0]
    while held[-1] < 3:
        held.append(two.until(lambda: samples(two, "gpu_held_seconds_total").get(None), "the counter to grow"))
    waiter = two.detach("sh", "-c", "exit 1")
    two.run("gpuctl", "cancel", two.detach("--hold", "true"))
    two.run("gpuctl", "cancel", 1)
    two.run("gpuctl", "wait", waiter, status=1)
    two.until_no_tickets()

    held.append(samples(two, "gpu_held_seconds_total")[None])
    assert held == sorted(held)
    assert held[-1] == pytest.approx(2 * two.record(1)["ran"] + two.record(waiter)["ran"], abs=0.01)
    assert 0 < samples(two, "gpu_busy_seconds_total")[None] <= held[-1] / 2
    assert {name: count for name, count in samples(two, "jobs_ended_total").items() if count} == {
        "cancelled": 2,
        "failed": 1,
    }
    assert samples(two, "job_wait_seconds_bucket")["300"] == samples(two, "job_wait_seconds_count")[None] == 2
    waited = two.record(1)["waited"] + two.record(waiter)["waited"]
    assert samples(two, "job_wait_seconds_sum")[None] == pytest.approx(waited, abs=0.01)


def test_no_command_that_only_looks_creates_the_ledger(one):
    for words in (["metrics"], ["doctor"], ["status"], ["history"], ["report"], ["audit"], ["config", "--gres"]):
        one.run("gpuctl", *words)
    for verb in ("show", "why", "logs", "wait", "cancel", "release", "retry"):
        assert "no job 1" in one.run("gpuctl", verb, 1, status=125).stderr
    assert not list(one.folder.glob("*ledger*")) and not one.log_path().exists()

    one.run("gpuctl", "wait", one.detach("true"))  # This leaves a spool.
    one.until_no_tickets()
    one.kill_all()
    delete_folder(one.ledger)
    one.run("gpuctl", "metrics")
    assert not one.ledger.exists()


@needs_prometheus
def test_promtool_accepts_the_metrics_and_the_rules(one):
    one.hold("-n", 'a "b"\n\\c')
    one.run("promtool", "check", "metrics", input=one.run("gpuctl", "metrics").stdout)
    one.run("promtool", "check", "rules", ALERTS)


@needs_prometheus
@pytest.mark.slow
def test_each_alert_fires_on_metrics_that_gpuctl_has_printed_and_none_on_a_sound_machine(four):
    def firing():
        """The alerts after two hours in which `gpuctl metrics` has printed what it prints now."""
        lines = [line.rsplit(" ", 1) for line in four.run("gpuctl", "metrics").stdout.splitlines() if line[0] != "#"]
        series = [{"series": name, "values": f"{values.get(name, value)}+0x130"} for name, value in lines]
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        test = {"interval": "1m", "input_series": series, "promql_expr_test": [{"expr": expression, "eval_time": "2h"}]}
        (four.work / "test.yml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
        said = four.run("promtool", "test", "rules", "test.yml", status=None)
        assert said.returncode == 0 or "got:" in said.stdout + said.stderr, said
        return set(re.findall(r'alertname="(\w+)"', said.stdout + said.stderr))

    values = {}  # For what would take too long to bring about. promtool's clock begins at 0.
    four.gpus[3].partition({0: "1g.10gb"})
    four.hardware.save()
    first = four.hold("--devices", "0")
    assert firing() == set()

    four.queue("--devices", "0", env={"JOB_ID": "7"})
    four.gpus[1].lost, four.gpus[2].ecc_errors = True, 1
    four.hardware.save()
    four.spawn(*CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": four.gpus[2].uuid}).line()
    four.kill_keeper(first.id)
    four.signal(four.ticket(2)["keeper"], 19)
    (four.ledger / "9.json").write_text(json.dumps(four.ticket(first.id) | {"id": 9, "protocol": 1}))
    (four.ledger / "8.json").write_text(json.dumps(four.ticket(first.id) | {"id": 8, "protocol": 1}))
    values = {"gpurun_status_timestamp_seconds": 0, "gpurun_idle_leases": 1, "gpurun_longest_wait_seconds": 90000}
    assert firing() == {rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}


@needs_prometheus
@pytest.mark.slow
def test_every_query_of_the_dashboard_has_data_in_a_prometheus_that_scrapes_a_sandbox(machine):
    box = machine(None)
    exporter = box.spawn("gpuctl", "sandbox", "--", sys.executable, "-c", EXPORTER, *CUDA_JOB, "16", "busy")
    scrape = {"job_name": "gpurun", "static_configs": [{"targets": [f"127.0.0.1:{exporter.line()}"]}]}
    intervals = {"scrape_interval": "4s", "scrape_timeout": "4s", "evaluation_interval": "2s"}
    settings = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}
    (box.work / "prometheus.yml").write_text(yaml.dump(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    server = box.spawn("prometheus", *flags)

    def get(path, **query):
        url = f"http://{address}/api/v1/{path}?{urlencode(query)}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as answer:  # It may not listen yet.
            return json.load(answer)["data"]

    def has_data(expression):
        query = expression.replace("$instance", ".*").replace("$__range", "1h")
        found = get("query", query=query, time=time.time())
        return found and found["result"] and all(each["value"][1] != "NaN" for each in found["result"])

    dashboard = json.loads((ROOT / "monitoring/grafana-dashboard.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) > 10
    for expression in expressions:
        wait_until(lambda expression=expression: has_data(expression), expression, lambda: server.said + exporter.said)
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    assert get(f"label/{label}/values", **{"match[]": metric}) == scrape["static_configs"][0]["targets"]
    assert {(rule["health"], rule["state"]) for rule in get("rules")["groups"][0]["rules"]} == {("ok", "inactive")}
