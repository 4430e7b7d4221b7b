def hint_for(name: str) -> str:
    return ""
