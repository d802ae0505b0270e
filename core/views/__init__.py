"""A build's report as people read it: the page, the top costs, and the difference of two builds."""
