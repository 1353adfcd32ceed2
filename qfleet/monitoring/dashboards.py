"""Rendering of a `DashboardSpec` as Grafana JSON."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueTextMode, DataSourceRef
from grafana_foundation_sdk.models.dashboard import Threshold, VariableRefresh

from qfleet.monitoring.panels import DashboardSpec, Panel

DATASOURCE_UID = "qfleet-prometheus"
_DATASOURCE = DataSourceRef("prometheus", DATASOURCE_UID)


def _configure_panel[P: (stat.Panel, timeseries.Panel)](builder: P, panel: Panel, label: str) -> P:
    """Add the queries and texts of `panel` to `builder`. The dashboard variable `label` filters them."""
    for ref_id, (legend, expression) in zip("ABCD", panel.queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression.replace("SELECTOR", f'{label}="${label}"'))
        query.legend_format(legend).ref_id(ref_id)
        builder.with_target(query.instant() if isinstance(builder, stat.Panel) else query.range())
    return builder.title(panel.title).description(panel.description).unit(panel.unit).datasource(_DATASOURCE)


def _make_stat_builder(panel: Panel) -> stat.Panel:
    thresholds = [Threshold(None, "green")]
    if panel.alert_threshold:
        thresholds.append(Threshold(panel.alert_threshold, "red"))
    builder = stat.Panel().span(6).height(4).thresholds(dashboard.ThresholdsConfig().steps(thresholds))
    builder.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return builder.text_mode(BigValueTextMode.VALUE_AND_NAME)


def _make_time_series_builder() -> timeseries.Panel:
    return timeseries.Panel().span(8).height(7).legend(common.VizLegendOptions().show_legend(True))


def render_dashboard(spec: DashboardSpec) -> str:
    """Return the JSON model of the dashboard."""
    variable = dashboard.QueryVariable(spec.label).query(f"label_values(up, {spec.label})")
    builder = dashboard.Dashboard(spec.title).uid(spec.uid).tags(["qfleet"])
    builder.refresh("10s").time("now-1h", "now")
    builder.with_variable(variable.datasource(_DATASOURCE).refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for panel in spec.summary_panels:
        builder.with_panel(_configure_panel(_make_stat_builder(panel), panel, spec.label))
    for title, panels in spec.rows.items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(_configure_panel(_make_time_series_builder(), panel, spec.label))
    model = json.loads(JSONEncoder().encode(builder.build()))
    for panel_id, panel_model in enumerate(model["panels"], 1):
        panel_model["id"] = panel_id
    return json.dumps(model, indent=2, ensure_ascii=False)
