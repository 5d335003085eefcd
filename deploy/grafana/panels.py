"""The queries and panels that the dashboards are made of."""

from collections.abc import Mapping
from typing import TypeVar

from grafana_foundation_sdk.builders import barchart, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stat.Panel | timeseries.Panel | barchart.Panel
Kind = TypeVar("Kind", stat.Panel, timeseries.Panel, barchart.Panel)

SOURCE = styles.DataSourceRef("prometheus", "${datasource}")
RECENT = "$__rate_interval"  # for a point on a graph
SHOWN = "$__range"  # for one figure over all the time that the dashboard shows


def series(name: str, *matchers: str) -> str:
    labels = ", ".join(['model_name=~"$model"', 'instance=~"$instance"', *matchers])
    return f"lookup_{name}{{{labels}}}"


def rate(name: str, *matchers: str, by: str = "", window: str = RECENT) -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[{window}]))".replace(" by () ", "")


def ratio(part: str, whole: str) -> str:
    """Has no value, where plain division would give NaN, while nothing happens."""
    return f"{part} / ({whole} > 0)"


def quantile(share: float, histogram: str, by: str = "le", window: str = RECENT) -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_seconds_bucket', by=by, window=window)})"


def figure(
    title: str, description: str, unit: str, query: str, colors: Mapping[float | None, str] | None = None
) -> Panel:
    """One number. Each of the `colors` applies from its value up, and that of None below them all."""
    steps = [models.Threshold(value, color) for value, color in (colors or {None: "text"}).items()]
    return (
        _described(stat.Panel(), title, description, unit)
        .span(4)
        .height(4)
        .no_value("idle")
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(_query(query).instant())
    )


def graph(title: str, description: str, unit: str, queries: Mapping[str, str], stacked: bool = False) -> Panel:
    """Lines over time. `queries` are keyed by their legends."""
    panel = (
        _described(timeseries.Panel(), title, description, unit)
        .min(0)
        .fill_opacity(40 if stacked else 5)
        .stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL if stacked else styles.StackingMode.NONE))
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    )
    for number, (legend, query) in enumerate(queries.items()):
        panel.with_target(_query(query).ref_id(chr(ord("A") + number)).legend_format(legend).range())
    return panel


def percentiles(title: str, description: str, histogram: str) -> Panel:
    return graph(title, description, "s", {f"p{rank}": quantile(rank / 100, histogram) for rank in (50, 95, 99)})


def bars(title: str, description: str, unit: str, query: str, label: str) -> Panel:
    """A bar for each value of a numeric label, which as text would sort 10 before 2."""

    def convert(kind: str) -> models.DataTransformerConfig:
        conversions = [{"targetField": label, "destinationType": kind}]
        return models.DataTransformerConfig("convertFieldType", options={"conversions": conversions})

    sort = models.DataTransformerConfig("sortBy", options={"sort": [{"field": label}]})
    return (
        _described(barchart.Panel(), title, description, unit)
        .min(0)
        .x_field(label)
        .legend(common.VizLegendOptions().show_legend(False))
        .transformations([convert("number"), sort, convert("string")])
        .with_target(_query(query).instant().format(PromQueryFormat.TABLE))
    )


def build_dashboard(name: str, description: str, rows: Mapping[str, list[Panel]]) -> models.Dashboard:
    others = dashboard.DashboardLink("lookup").type(models.DashboardLinkType.DASHBOARDS).tags(["lookup"])
    builder = (
        dashboard.Dashboard(f"lookup: {name}")
        .uid(f"lookup-{name}")
        .description(description)
        .tags(["lookup"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_variable("model", "label_values(lookup_info, model_name)"))
        .with_variable(_variable("instance", 'label_values(lookup_info{model_name=~"$model"}, instance)'))
    )
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    built = builder.build()
    for number, placed in enumerate(built.panels or [], 1):
        placed.id_val = number
    return built


def _described(panel: Kind, title: str, description: str, unit: str) -> Kind:
    return panel.title(title).description(description).unit(unit).datasource(SOURCE).span(8).height(8)


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id("A")


def _variable(name: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        # Not the list of values, which is empty if the page opens while the model still loads.
        .all_value(".+")
        .current(models.VariableOption(text="All", value="$__all"))
    )
