"""What the table of a report says, in words."""

import pandas as pd

from workbench.analysis.baselines import NAMES

MARGIN = 1.05  # two errors whose ratio is below this are level
EXACT = 1e-10  # and so are two below this, which rounding alone gives


def verdict(table: pd.DataFrame) -> str:
    """A line for each model, on how its `error` compares with the best baseline's at each horizon."""
    errors = table[table.measure == "error"].pivot(index="horizon", columns="model", values="value").clip(lower=EXACT)
    models, lines = [name for name in table.model.unique() if name not in NAMES], []
    for model in models:
        name = "the model" if models == ["model"] else f'"{model}"'
        if model not in errors:
            lines.append(f"There is no verdict on {name}: it forecasts no observation that changes.")
            continue
        best, ratios = errors[list(NAMES)].idxmin(axis=1), errors[model] / errors[list(NAMES)].min(axis=1)
        wins, losses, sentences = ratios < 1 / MARGIN, ratios > MARGIN, []
        for baseline, lost in ratios[losses].groupby(best):
            sentences.append(f'The baseline "{baseline}" beats {name} {_ahead(lost)}.')
            sentences.append(f"There the model has {_times(lost)} its error.")
        for baseline, level in ratios[~wins & ~losses].groupby(best):
            sentences.append(f'The baseline "{baseline}" is as good as {name} {_ahead(level)}.')
        if len(won := ratios[wins]):
            subject = name[0].upper() + name[1:]
            sentences.append(f"{subject} beats every baseline {_ahead(won)}, with {_times(won)} the best one's error.")
        lines.append(" ".join(sentences))
    return "\n".join(lines)


def number(value: float) -> str:
    """Three digits, or every digit before the point."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def _ahead(ratios: pd.Series) -> str:
    return f"at {_listed(list(map(number, ratios.index)))} step{'s' * (list(ratios.index) != [1])} ahead"


def _times(ratios: pd.Series) -> str:
    return f"{_listed(list(map(number, ratios)))} times"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
