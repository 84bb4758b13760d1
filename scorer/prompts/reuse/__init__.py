"""Reuses what a chat template wrote for the turns that it has already rendered.

A template spends its time in top-level loops over the messages and the tools. Jinja forgets a pass's
variables when it ends, and the sandbox lets a template change nothing but namespaces. So the text of a
stretch of passes, and the namespaces after it, depend only on:

- the outer variables that the loop's body and its macros name, as they were when the loop began;
- the items of the list up to the furthest one that these passes, or earlier ones, looked at;
- the list's length, if they looked at that.

`rewrite` finds the variables, and makes every look at the list go through `passes`. That module keeps each
stretch's result, and uses it again only where all three are the same, byte for byte.
"""
