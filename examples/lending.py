"""Lending with a person in the loop: lend, refuse, or ask a loan officer, whichever costs least.

The costs of the two mistakes, 5 and 1, come with the data. The officer is made up: one who takes a
fee of 0.3, and misjudges one applicant in ten.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tfsvi

FEE, SLIPS = 0.3, 0.1

applicants = pd.read_csv(Path(__file__).with_name("credit.csv")).sample(frac=1, random_state=0)
risks = applicants.pop("risk")
x, x_test, y, y_test = applicants[:600], applicants[600:], risks[:600], risks[600:]
classifier = tfsvi.sklearn.BayesianClassifier(random_state=0).fit(x, y)

# A row for each action, and a column for each class, in any order.
costs = pd.DataFrame({"good": [0, 1], "bad": [5, 0]}, index=["lend", "refuse"], dtype=float)
costs.loc["ask"] = FEE + SLIPS * costs.max()
predictor = tfsvi.Predictor(classifier.model_, costs=costs)
outputs = predictor.predict(x_test)
actions = costs.index[outputs["action"]]
print(actions.value_counts().to_string())

alone = tfsvi.Predictor(classifier.model_, costs=costs.drop("ask")).predict(x_test)
policies = {
    "lend if probably good": np.where(classifier.predict(x_test) == "good", "lend", "refuse"),
    "refuse everyone": ["refuse"] * len(x_test),
    "always ask": ["ask"] * len(x_test),
    "least cost, with no one to ask": costs.index[alone["action"]],
    "least cost": actions,
}
paid = pd.DataFrame(
    {
        name: [costs.loc[pair] for pair in zip(chosen, y_test, strict=True)]
        for name, chosen in policies.items()
    }
)
print(f"\nCost for each applicant\n{paid.agg(['mean', 'sem']).T.round(2)}")
print(f"The model expected {outputs['expected_cost'].mean():.2f}")

# The file decides by itself, and knows the actions' names, which the web page shows.
report = tfsvi.export.tflite(predictor, "output/lending.tflite", batch_size=1, sample_inputs=x)
print(f"{report.path} chooses among {report.description['heads'][0]['actions']}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 3.8), layout="constrained")
risk = outputs["probabilities"][:, list(classifier.classes_).index("bad")]
for name, cost in costs.iterrows():
    (line,) = left.plot([0, 1], cost[["good", "bad"]], linewidth=1, label=name)
    own = actions == name
    left.scatter(risk[own], outputs["expected_cost"][own], s=14, color=line.get_color())
left.set(xlabel="probability of a bad risk", ylabel="expected cost", xlim=(0, 1), ylim=(0, 1.1))
left.legend(loc="upper right")
right.barh(paid.columns, paid.mean(), xerr=paid.sem(), color=["0.7"] * 4 + ["C4"])
right.set(xlabel="cost for each test applicant, ± a standard error")
right.invert_yaxis()
figure.savefig("output/lending.png", dpi=100)
print("Plot: output/lending.png")
