"""One measured figure, with the target that it is held to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
    unit: str  # "%" shows a fraction as a percentage
    at_least: float | None = None
    at_most: float | None = None

    def format_value(self, value):
        return f"{value:.1%}" if self.unit == "%" else f"{value:.4g} {self.unit}".strip()

    def format_target(self):
        if self.at_least is not None:
            bound, is_met = (
                f"at least {self.format_value(self.at_least)}",
                self.value >= self.at_least,
            )
        elif self.at_most is not None:
            bound, is_met = f"at most {self.format_value(self.at_most)}", self.value <= self.at_most
        else:
            return ""
        return f"{bound}: {'met' if is_met else 'missed'}"
