"""Mixed traffic and faults for a long time, with every answer and every save checked."""
