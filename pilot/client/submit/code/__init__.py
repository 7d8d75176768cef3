"""Packs the function of a call with all that it needs: variables, source and the settings of the script."""
