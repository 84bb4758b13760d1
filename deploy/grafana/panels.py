"""The kinds of panel that the dashboard has, and how each looks."""

import warnings
from string import ascii_uppercase

# The SDK warns that this format is old, but older versions of Grafana cannot read the new one.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
    from grafana_foundation_sdk.models import common as options
    from grafana_foundation_sdk.models import dashboard as kinds

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
GREY, BLUE, GREEN, ORANGE, RED = "#464c54", "semi-dark-blue", "dark-green", "dark-orange", "dark-red"

Panel = stat.Panel | timeseries.Panel

# A series has the same colour in every graph, and only a failure is red.
_COLOURS = {
    "red": "errors|5xx|failed|lost|malformed|different|not_followed|no_endpoint|overloaded|prefill_failed"
    "|refused_.*|internal_error|down|silent|ejected",
    "orange": "4xx|overdue|full|without the router|p99",
    "yellow": "p90",
    "green": "requests|up|2xx|ok|room|equal|achieved|p50",
    "blue": "predicted|starting",
    "purple": "possible",
}
# Without a least height, a graph of zeros would have an axis up to 100, or to 10000%.
_LEAST_TOP = {"percentunit": 0.1, "s": 0.01, "bytes": 1 << 20}


def _stat(
    title: str, description: str, query: str, legend: str, steps: dict[float | None, str]
) -> stat.Panel:
    """The first of `steps` has the key None. Its colour is that of a panel with no value."""
    thresholds = [kinds.Threshold(value, colour) for value, colour in steps.items()]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit("none")
        .datasource(SOURCE)
        .color_mode(options.BigValueColorMode.BACKGROUND_SOLID)
        .color_scheme(dashboard.FieldColor().mode(kinds.FieldColorModeId.THRESHOLDS))
        .thresholds(dashboard.ThresholdsConfig().mode(kinds.ThresholdsMode.ABSOLUTE).steps(thresholds))
        .graph_mode(options.BigValueGraphMode.NONE)
        .text_mode(options.BigValueTextMode.NAME if legend else options.BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).legend_format(legend).instant())
    )


def value(
    title: str, description: str, unit: str, query: str, steps: dict[float, str], empty: str, legend: str = ""
) -> stat.Panel:
    """A current value, in the colour of the last step that it reaches. A `legend` is shown in its place."""
    panel = _stat(title, description, query, legend, {None: GREY, **steps})
    return panel.unit(unit).decimals(1).no_value(empty).span(3).height(4)


def names(title: str, description: str, query: str, legend: str) -> stat.Panel:
    """A line for each series: grey for the value -1, green for 0, orange for 1 and red for 2."""
    return (
        _stat(title, description, query, legend, {None: GREY, 0: GREEN, 1: ORANGE, 2: RED})
        .orientation(options.VizOrientation.HORIZONTAL)
        .text(common.VizTextDisplayOptions().value_size(16))
        .span(8)
        .height(5)
    )


def graph(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 8, empty: str = "None"
) -> timeseries.Panel:
    """The keys of `queries` are the legends."""
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .axis_soft_max(_LEAST_TOP.get(unit, 1))
        .no_value(empty)
        .line_width(2)
        .show_points(options.VisibilityMode.NEVER)
        .span(width)
        .height(8)
        .datasource(SOURCE)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )
    for colour, legends in _COLOURS.items():
        # A legend with no label in it is known now, so most graphs need few of these.
        if any("{{" in each or each in legends.split("|") for each in queries):
            fixed = kinds.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})
            panel.override_by_regexp(f"/^({legends})$/", [fixed])
    for name, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(name).expr(query).legend_format(legend).range())
    return panel


def bars(
    title: str, description: str, label: str, counts: str, width: int = 8, are_faults: bool = False
) -> timeseries.Panel:
    """Counts by a label, stacked in one bar for each interval. Values that never rose are left out."""
    panel = (
        graph(
            title,
            f"{description} Each bar is a count.",
            "short",
            {f"{{{{{label}}}}}": f"{counts} > 0"},
            width,
        )
        .interval("1m")
        .max_data_points(60)
        .decimals(0)
        .axis_soft_max(5)
        .draw_style(options.GraphDrawStyle.BARS)
        .bar_alignment(options.BarAlignment.BEFORE)
        .line_width(1)
        .fill_opacity(80)
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    )
    if are_faults:
        panel.color_scheme(dashboard.FieldColor().mode(kinds.FieldColorModeId.SHADES).fixed_color("red"))
    return panel
