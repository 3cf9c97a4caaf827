"""Write sales.csv: 500 synthetic customers for a churn example. Requires pandas."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

CUSTOMER_COUNT = 500


def generate_customers(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Return a table whose label, `churned`, follows a logistic model of four columns."""
    plan_index = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    tenure_days = rng.integers(1500, size=row_count)
    support_calls = rng.poisson(2, row_count)
    age = rng.integers(18, 80, row_count)
    monthly_spend = (20 + 25 * plan_index + tenure_days / 100) * rng.lognormal(0, 0.2, row_count)
    churn_logit = (
        1.6 * (support_calls - 2)
        + (750 - tenure_days) / 250
        - 1.5 * plan_index
        + 2.5 * (age < 30)
        - 1
    )
    customer_numbers = rng.choice(10**5, row_count, replace=False)
    return pd.DataFrame(
        {
            "customer_id": [f"C{number:05}" for number in customer_numbers],
            "joined": np.datetime64("2026-12-01") - tenure_days.astype("m8[D]"),
            "region": rng.choice(["North", "South", "East", "West"], row_count),
            "plan": np.array(["basic", "plus", "premium"])[plan_index],
            "age": pd.Series(age, dtype="Int64").mask(rng.random(row_count) < 0.08),
            "monthly_spend": monthly_spend.round(2),
            "support_calls": support_calls,
            "churned": np.where(rng.random(row_count) < expit(churn_logit), "yes", "no"),
        }
    )


if __name__ == "__main__":
    customers = generate_customers(np.random.default_rng(0), CUSTOMER_COUNT)
    customers.to_csv(Path(__file__).with_name("sales.csv"), index=False)
