"""A module beside the user's script."""

from pilot import task


@task
def double(number):
    return 2 * number
