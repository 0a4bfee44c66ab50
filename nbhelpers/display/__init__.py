"""Tables, plots and widgets. They read results and never measure."""

from nbhelpers.lazy import offer

__all__, __getattr__ = offer(
    __name__,
    {
        ".progress": "progress quietly",
        "plots": "ladder picture_grid plain_log scatter sign sweep",
        "reports": "report",
        "tables": "Table provenance table",
        "widgets": "picker upload",
    },
)
