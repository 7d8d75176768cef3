"""The recipe for Optuna in docs/coming-from.md."""

from tests.support import run_script
from tests.test_examples import blocks

CHECK = """
assert len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) == manager.counts()["Done"] == TRIALS
assert all(trial.value == objective(**trial.params) for trial in study.trials)
"""


def test_each_trial_is_a_unit_and_gets_its_own_value(tmp_path):
    run_script(tmp_path, blocks("docs/coming-from.md", "python")[0] + CHECK)
