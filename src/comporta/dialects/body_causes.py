"""The causes of refusal that concern a request's body."""

from comporta.dialects.wording import Cause, cause

BODY_CAUSES: dict[str, Cause] = {
    "body_too_large": cause(
        413,
        "file_too_large | File too large | The body exceeds {limit} bytes.",
        "arquivo_grande_demais | Arquivo grande demais | O corpo excede {limit} bytes.",
    ),
    "unsupported_encoding": cause(
        415,
        "unsupported_encoding | Unsupported encoding | Send this body without Content-Encoding.",
        "codificacao_nao_suportada | Codificação não suportada | Envie este corpo sem Content-Encoding.",
    ),
}
