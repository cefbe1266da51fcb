"""`init`: draft a first spec from a sample of the data. Only this package guesses; a build never does.

`draft.draft_spec` goes through these modules in order:

1. `files`, `folders` and `listing` choose the files and the glob for them.
2. `formats` detects the format. `delimited`, `json_layouts` and `pickles` find its options.
3. `sample` reads the first rows, and `profiles` summarises each column.
4. `features`, `fields` and `chats` turn the profiles into features. `splits` adds the splits that paths name.
5. `document` holds the result, and writes it as commented YAML.

Unless `--whole` is given, a read budget limits all of this to a few seconds.
"""
