"""What the commands tell a person about a mixture.

funnels         for each source, the way from records read to an epoch's tokens
run_summary     what `mix` prints, with the table of sources
mixture_stats   the numbers and findings of `stats`, and the records behind them
mixture_text    those for the terminal; `mixture_page` has them as HTML
"""
