"""The operator's console. It holds no rules: each page and form calls operations as the token that signed in."""
