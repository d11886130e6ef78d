"""Writes the rules in source.yaml in Prometheus's form, in Azure Monitor's and in the chart's."""

import argparse
import json
import re
from pathlib import Path
from string import Template
from typing import Any

import yaml

Rule = dict[str, Any]
# By alert, and then by the threshold's name.
Thresholds = dict[str, dict[str, Any]]

PERIOD = "30d"
UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86400}
AZURE_SEVERITY = {"critical": 1, "warning": 2}
AZURE_MAX_RULES = 20
# Azure fails a recording rule that reads over 15 million samples, as 30 days of three pools'
# counters would. Windows longer than this are added up from recorded counts instead.
AZURE_LONGEST_RAW_WINDOW = "6h"


def seconds(duration: str) -> int:
    return int(duration[:-1]) * UNIT_SECONDS[duration[-1]]


def default_thresholds(source: Rule) -> Thresholds:
    burns = {
        # One failure in four launches is a 25x burn, hence the floor of three events.
        slo["alert"]: {"target": slo["target"], "events": 3}
        for slo in source["slos"]
    }
    others = (entry for entries in source["groups"].values() for entry in entries)
    return burns | {entry["alert"]: entry.get("thresholds", {}) for entry in others}


def fill(text: str, thresholds: dict[str, Any]) -> str:
    return re.sub(r"<(\w+)>", lambda m: str(thresholds[m[1]]), text)


def alert(entry: Rule, thresholds: Thresholds, **labels: str) -> Rule:
    own = thresholds[entry["alert"]]
    return {
        "alert": entry["alert"],
        "expr": fill(entry["expr"], own),
        **({"for": entry["for"]} if "for" in entry else {}),
        "labels": {"severity": entry["severity"], **labels},
        "annotations": {
            "summary": fill(entry["summary"], own),
            "description": fill(entry["description"], own),
            "runbook_url": f"docs/runbooks/{entry['alert']}.md",
            "dashboard_url": f"/d/windlass-{entry['dashboard']}",
        },
    }


def slo_counts(slo: Rule) -> list[Rule]:
    """The events of the last five minutes, in one series for each cluster."""
    return [
        {
            "record": f"slo:windlass_{kind}_count:increase5m",
            "expr": f"sum by (cluster) (increase({slo[kind]}[5m]))",
            "labels": {"slo": slo["slo"]},
        }
        for kind in ("bad", "total")
    ]


def slo_rules(
    slo: Rule, burn_rates: list[Rule], thresholds: Thresholds, for_azure: bool
) -> list[Rule]:
    """Every window is computed from counts: an average of ratios would weigh idle minutes too."""
    name = slo["slo"]
    budget = fill("(1 - <target>)", thresholds[slo["alert"]])

    def count(kind: str, window: str) -> str:
        if for_azure and seconds(window) > seconds(AZURE_LONGEST_RAW_WINDOW):
            # Azure records once a minute, so each event is in five samples.
            counts = f'slo:windlass_{kind}_count:increase5m{{slo="{name}"}}'
            return f"(sum by (cluster) (sum_over_time({counts}[{window}])) / 5)"
        return f"sum by (cluster) (increase({slo[kind]}[{window}]))"

    def record(series: str, expr: str) -> Rule:
        return {"record": f"slo:windlass_{series}", "expr": expr, "labels": {"slo": name}}

    def burn(rate: Rule) -> Rule:
        long, short, selector = rate["long"], rate["short"], f'{{slo="{name}"}}'
        above = f"{selector} > {rate['factor']} * {budget}"
        entry = {
            "alert": slo["alert"],
            "expr": f"slo:windlass_errors:ratio_rate{long}{above}\n"
            f"  and slo:windlass_errors:ratio_rate{short}{above}\n"
            f"  and slo:windlass_bad_events:increase{long}{selector} > <events> - 0.5",
            "summary": f"The error budget of {name} is burning.",
            "description": f"In the last {long}, {{{{ $value | humanizePercentage }}}} of "
            f"{slo['bad_event']}. The objective is <target>.",
            "dashboard": "overview",
        }
        return alert(rate | entry, thresholds, long=long, short=short)

    longs = [*(rate["long"] for rate in burn_rates), PERIOD]
    windows = sorted({*longs, *(rate["short"] for rate in burn_rates)}, key=seconds)
    return [
        *(
            record(f"errors:ratio_rate{w}", f"{count('bad', w)}\n  / {count('total', w)}")
            for w in windows
        ),
        *(record(f"bad_events:increase{w}", count("bad", w)) for w in longs),
        record(f"events:increase{PERIOD}", count("total", PERIOD)),
        record("error_budget:ratio", f"{count('total', '5m')} * 0 + {budget}"),
        *(burn(rate) for rate in burn_rates),
    ]


def expand(rule: Rule, patterns: dict[str, str], speed: int) -> Rule:
    """Fills in the source's shorthands, and divides every duration by `speed`."""

    def scaled(duration: str) -> str:
        return duration if speed == 1 else f"{seconds(duration) * 1000 // speed}ms"

    expr = Template(rule["expr"]).substitute(patterns)
    expr = re.sub(r"seconds\((\w+)\)", lambda m: f"{seconds(m[1]) / speed:g}", expr)
    expr = re.sub(r"\[(\d+[mhd])\]", lambda m: f"[{scaled(m[1])}]", expr)
    expr = re.sub(
        r"(?<![\w:])(windlass_\w+|up\b)(\{)?",
        lambda m: m[1] + '{job="windlass"' + ("," if m[2] else "}"),
        expr,
    )
    return rule | {"expr": expr} | ({"for": scaled(rule["for"])} if "for" in rule else {})


def groups(
    source: Rule, thresholds: Thresholds, speed: int = 1, for_azure: bool = False
) -> dict[str, list[Rule]]:
    slos, rates = source["slos"], source["burn_rates"]
    counts = [rule for slo in slos for rule in slo_counts(slo)]
    written = {
        **({"slo-counts": counts} if for_azure else {}),
        **{f"slo-{slo['slo']}": slo_rules(slo, rates, thresholds, for_azure) for slo in slos},
        **{
            name: [alert(entry, thresholds) for entry in entries]
            for name, entries in source["groups"].items()
        },
    }
    return {
        f"windlass-{name.replace('_', '-')}": [expand(r, source["patterns"], speed) for r in rules]
        for name, rules in written.items()
    }


class Dumper(yaml.SafeDumper):
    """Keeps the line breaks of expressions readable."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def prometheus(rule_groups: dict[str, list[Rule]], **more: Thresholds) -> str:
    listed = [{"name": name, "rules": rules} for name, rules in rule_groups.items()]
    text = yaml.dump({**more, "groups": listed}, Dumper=Dumper, sort_keys=False, width=1000)
    return "# Generated from alerts/source.yaml by `make generate`.\n" + text


def chart(source: Rule, defaults: Thresholds) -> str:
    """The rules with <Alert.name> in place of each threshold, for the chart to fill in."""
    blanks = {alert: {name: f"<{alert}.{name}>" for name in own} for alert, own in defaults.items()}
    return prometheus(groups(source, blanks), thresholds=defaults)


def azure_rule(rule: Rule) -> Rule:
    common = {"expression": rule["expr"], "labels": rule["labels"], "enabled": True}
    if "record" in rule:
        return {"record": rule["record"], **common}
    notes = rule["annotations"]
    return {
        "alert": rule["alert"],
        **common,
        **({"for": f"PT{seconds(rule['for']) // 60}M"} if "for" in rule else {}),
        "severity": AZURE_SEVERITY[rule["labels"]["severity"]],
        "annotations": notes
        | {
            "runbook_url": f"[concat(parameters('repositoryUrl'), '/{notes['runbook_url']}')]",
            "dashboard_url": f"[concat(parameters('grafanaUrl'), '{notes['dashboard_url']}')]",
        },
        "resolveConfiguration": {"autoResolved": True, "timeToResolve": "PT5M"},
        "actions": [{"actionGroupId": "[parameters('actionGroupId')]"}],
    }


def azure(rule_groups: dict[str, list[Rule]]) -> str:
    """An ARM template. Azure takes at most 20 rules a group, evaluated once a minute at most."""
    for name, rules in rule_groups.items():
        if len(rules) > AZURE_MAX_RULES:
            raise SystemExit(f"{name} has {len(rules)} rules; Azure takes {AZURE_MAX_RULES}")
    required = {
        "workspaceId": "Resource ID of the Azure Monitor workspace",
        "clusterName": "The cluster label of the metrics, by default the cluster's name",
        "actionGroupId": "Resource ID of the action group to notify",
    }
    optional = {
        "location": ("[resourceGroup().location]", "The workspace's region"),
        "repositoryUrl": (".", "Where the repository's files are served, for runbook links"),
        "grafanaUrl": ("", "Grafana's address, for dashboard links"),
    }
    template = {
        "$schema": "https://schema.management.azure.com/schemas/2019-04-01/deploymentTemplate.json#",
        "contentVersion": "1.0.0.0",
        "parameters": {
            name: {"type": "string", "metadata": {"description": text}}
            for name, text in required.items()
        }
        | {
            name: {"type": "string", "defaultValue": default, "metadata": {"description": text}}
            for name, (default, text) in optional.items()
        },
        "resources": [
            {
                "type": "Microsoft.AlertsManagement/prometheusRuleGroups",
                "apiVersion": "2023-03-01",
                "name": f"[concat('{name}-', parameters('clusterName'))]",
                "location": "[parameters('location')]",
                "properties": {
                    "enabled": True,
                    "scopes": ["[parameters('workspaceId')]"],
                    "clusterName": "[parameters('clusterName')]",
                    "interval": "PT1M",
                    "rules": list(map(azure_rule, rules)),
                },
            }
            for name, rules in rule_groups.items()
        ],
    }
    return json.dumps(template, indent=2) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument(
        "--speed", type=int, default=1, help="divide all durations by this, for a live test"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="ALERT.NAME=VALUE", help="set a threshold"
    )
    parser.add_argument("--chart", type=Path, help="also write the chart's rules, to this file")
    args = parser.parse_args()
    source = yaml.safe_load(Path(__file__).with_name("source.yaml").read_text())
    thresholds = default_thresholds(source)
    for change in args.set:
        parts = re.fullmatch(r"(\w+)\.(\w+)=(\d+[mhd]|\d+(?:\.\d+)?)", change)
        default = thresholds.get(parts[1], {}).get(parts[2]) if parts else None
        if not parts or default is None or isinstance(default, str) != parts[3][-1].isalpha():
            parser.error(f"--set {change}: docs/alerts.md lists the thresholds and their forms")
        thresholds[parts[1]][parts[2]] = parts[3] if isinstance(default, str) else float(parts[3])
    (args.out / "prometheus.yaml").write_text(prometheus(groups(source, thresholds, args.speed)))
    (args.out / "azure-monitor.json").write_text(azure(groups(source, thresholds, for_azure=True)))
    if args.chart:
        args.chart.write_text(chart(source, thresholds))


if __name__ == "__main__":
    main()
