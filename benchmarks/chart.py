"""The chart in docs/performance.md."""

from matplotlib import pyplot

_OURS, _OTHERS = "#1f6feb", "#9aa4ae"


def draw(path: str, tokens: dict[str, dict[str, float]], flows: dict[str, float]) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 4, figsize=(11, 2.4), layout="constrained")
    flows = {name: flows[name] for name in ("bare SDK", "memory", "Redis", "SQLite", "proxy, Redis")}
    series = [(f"Seal and open {size}, µs", times, "%.0f") for size, times in tokens.items()]
    for panel, (title, values, style) in zip(panels, [*series, ("A flow, times bare", flows, "%.2f")], strict=True):
        colors = [_OURS if name in ("Sealer", *list(flows)[1:]) else _OTHERS for name in values]
        panel.bar_label(panel.barh(list(values), list(values.values()), color=colors), fmt=style, padding=2)
        panel.set(title=title, xticks=[], xmargin=0.2)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
