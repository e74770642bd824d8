"""What the commands tell a person about a store or a tokenizer.

showing           chosen examples under a fitting, ready for `tokentint.paint`
stats, findings   a store in numbers, and what in them deserves attention
listing           the records behind those numbers
text, page        the numbers for the terminal, and as one HTML page with `charts`
check             what a tokenizer and its chat template do to data
summary           the lines that `prepare` prints
funnel/           the way from records read to tokens trained, with samples of what was removed
mixtures/         all that for a mixture
pages/            the templates and the style sheet of the HTML page
"""
