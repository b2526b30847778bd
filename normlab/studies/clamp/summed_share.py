"""How much slower, from one run? Its step share, summed up to T, may be its baseline's T."""

# Found afterwards in the logs of the study `law`, and fixed before the runs of the other two.
PREDICTION = (
    "For clamped runs of the MLP on the full batch, the sum is within 15% of the baseline's T in "
    "the median, and is low. It fails for the free transformer."
)
