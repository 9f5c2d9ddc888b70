"""Every cause of a refusal, by name.

To add a refusal, add an entry to `CAUSES`, and raise `Refusal` with that entry's name. For example:

    "account_closed": cause(
        403,
        "account_closed | Account closed | This account was closed on {day}.",
        "conta_encerrada | Conta encerrada | Esta conta foi encerrada em {day}.",
        advice=Advice("Open a new account.", "Abra uma nova conta."),
        on_any_route=True,
    ),

`rate_limited` and `invalid` build a cause that shares a common code, so they take only the messages.

A new code also needs a row in docs/responses.md. With `on_any_route`, the callers' page always lists the
cause. A cause that only a certain rule brings about goes beside that rule in `describe/possible_refusals.py`.
"""

from comporta.dialects.body_causes import BODY_CAUSES
from comporta.dialects.wording import Advice, Cause, cause, invalid, rate_limited

_DO_NOT_WAIT = Advice("Waiting will not help.", "Esperar não resolve.")
_GET_A_PLAN_OR_CREDITS = Advice(
    "Move to a plan that includes it, or ask for credits.",
    "Mude para um plano que inclua o recurso ou solicite créditos.",
)
_NEED_LESS_OR_GET_MORE = Advice(
    "Split the work into smaller requests, reserve less, or ask for a higher limit.",
    "Divida o trabalho em requisições menores, reserve menos ou solicite um limite maior.",
)
_WAIT_FOR_NEXT_DAY = Advice(
    "The request did not run. `Retry-After` gives the seconds until the next day.",
    "A requisição não foi executada. `Retry-After` informa os segundos até o dia seguinte.",
)
_WAIT_FOR_NEXT_MONTH = Advice(
    "The request did not run. `Retry-After` gives the seconds until the next month.",
    "A requisição não foi executada. `Retry-After` informa os segundos até o mês seguinte.",
)
_CAP_IS_ON_ONE_API_KEY = Advice(
    "This cap is on one API key. Your other API keys are not affected, and credits do not raise it.",
    "Este teto é de uma só chave de API. Ele não afeta as suas outras chaves, e créditos não o aumentam.",
)

CAUSES: dict[str, Cause] = {
    # Limits and quotas
    "origin_limit": rate_limited(
        "This address exceeded {limit} API requests per {period}.",
        "Este endereço excedeu {limit} requisições por {period}.",
        tip=Advice(
            "Everyone who calls from your IP address shares this limit, whatever their account.",
            "Todos os que usam o seu endereço IP dividem este limite, seja qual for a conta.",
        ),
    ),
    "account_limit": rate_limited(
        "This account exceeded {limit} API requests per {period}.",
        "Esta conta excedeu {limit} requisições por {period}.",
        tip=Advice(
            "This limit is the whole account's. Slow down, or move to a larger plan.",
            "Este limite é da conta inteira. Reduza o ritmo ou mude para um plano maior.",
        ),
    ),
    "route_limit": rate_limited(
        "The limit {name} allows {limit} requests per {period}.",
        "O limite {name} permite {limit} requisições por {period}.",
        tip=Advice(
            "Only requests that count towards the named limit have to wait.",
            "Só precisam esperar as requisições que contam para o limite indicado.",
        ),
    ),
    "unit_limit": rate_limited(
        "The limit {name} allows {limit} {unit} per {period}.",
        "O limite {name} permite {limit} {unit} por {period}.",
        tip=Advice(
            "A request that reserves less may fit sooner.",
            "Uma requisição com reserva menor pode caber antes.",
        ),
    ),
    "failure_limit": rate_limited(
        "The limit {name} allows {limit} failed attempts per {period}.",
        "O limite {name} permite {limit} tentativas malsucedidas por {period}.",
        tip=Advice(
            "Too many attempts failed. Check what you are sending: until the wait is over, a correct"
            " attempt is refused too.",
            "Houve tentativas malsucedidas demais. Confira o que está enviando: até o fim da espera,"
            " uma tentativa correta também é recusada.",
        ),
    ),
    "concurrency_limit": rate_limited(
        "The limit {name} allows {limit} requests at a time.",
        "O limite {name} permite {limit} requisições simultâneas.",
        tip=Advice("Run fewer requests at once.", "Faça menos requisições ao mesmo tempo."),
    ),
    "units_held": rate_limited(
        "What is left of the quota {name} is held by requests that are still running.",
        "O saldo da cota {name} está reservado por requisições em andamento.",
        tip=Advice(
            "The quota may not be spent yet: try again once your other requests have finished.",
            "A cota pode ainda não ter se esgotado: tente de novo quando as outras requisições terminarem.",
        ),
    ),
    "daily_quota": cause(
        429,
        "daily_quota_exceeded | Daily quota exceeded | The quota {name} allows {limit} per day.",
        "cota_diaria_excedida | Cota diária excedida | A cota {name} permite {limit} por dia.",
        advice=_WAIT_FOR_NEXT_DAY,
    ),
    "monthly_quota": cause(
        429,
        "monthly_quota_exceeded | Monthly quota exceeded | The quota {name} allows {limit} per month.",
        "cota_mensal_excedida | Cota mensal excedida | A cota {name} permite {limit} por mês.",
        advice=_WAIT_FOR_NEXT_MONTH,
    ),
    "rejection_quota": cause(
        429,
        "rejection_limit_exceeded | Too many rejections"
        " | The quota {name} allows {limit} rejected requests per {period}.",
        "limite_de_recusas_excedido | Limite de recusas excedido"
        " | A cota {name} permite {limit} requisições recusadas por {period}.",
        advice=Advice(
            "Too many of your requests were rejected. Fix the cause, and resume after `Retry-After`.",
            "Muitas das suas requisições foram recusadas. Corrija a causa e retome após o `Retry-After`.",
        ),
    ),
    "not_in_plan": cause(
        403,
        "not_in_plan | Not in the plan | This plan does not include {name}.",
        "fora_do_plano | Fora do plano | Este plano não inclui {name}.",
        advice=_DO_NOT_WAIT,
        tip=_GET_A_PLAN_OR_CREDITS,
    ),
    "balance_empty": cause(
        403,
        "not_in_plan | Balance empty | The balance of {name} is empty. Add credits to continue.",
        "fora_do_plano | Saldo esgotado | O saldo de {name} está esgotado. Adicione créditos para continuar.",
        advice=_DO_NOT_WAIT,
        tip=_GET_A_PLAN_OR_CREDITS,
    ),
    "not_in_sandbox": cause(
        403,
        "not_in_plan | Not in the sandbox | The sandbox does not include {name}.",
        "fora_do_plano | Fora do sandbox | O sandbox não inclui {name}.",
        advice=_DO_NOT_WAIT,
        tip=Advice("Credits pay only for live requests.", "Os créditos só valem em produção."),
    ),
    "not_for_anonymous": cause(
        403,
        "not_in_plan | Account needed | A caller with no credentials cannot use {name}.",
        "fora_do_plano | Conta necessária | Não é possível usar {name} sem credenciais.",
        advice=_DO_NOT_WAIT,
        tip=Advice("Call with the credentials of an account.", "Use as credenciais de uma conta."),
    ),
    "invalid_cost": invalid(
        "The field {field} must be a whole number of 0 or more, under exactly that name in the JSON body.",
        "O campo {field} deve ser um número inteiro igual ou maior que 0, com esse nome exato no corpo JSON.",
    ),
    "repeated_parameter": invalid(
        "The query parameter {parameter} is repeated.", "O parâmetro de consulta {parameter} está repetido."
    ),
    "missing_case": invalid("The request must give {field}.", "A requisição deve informar {field}."),
    "unknown_case": invalid(
        "The value of {field} is not one that this API offers.",
        "O valor de {field} não está entre os que esta API oferece.",
    ),
    "unclear_case": invalid(
        "Give {field} once, as text and under exactly that name. Send one call in each request, and send"
        " JSON with Content-Type: application/json.",
        "Informe {field} uma só vez, como texto e com exatamente esse nome. Envie uma chamada por requisição,"
        " e envie JSON com Content-Type: application/json.",
    ),
    "cost_never_fits": cause(
        422,
        "cost_exceeds_allowance | Cost exceeds the allowance"
        " | This request costs {cost} and {name} allows at most {limit}. Waiting will not help.",
        "custo_acima_do_limite | Custo acima do limite"
        " | Esta requisição custa {cost} e {name} permite no máximo {limit}. Esperar não resolve.",
        advice=_NEED_LESS_OR_GET_MORE,
    ),
    "balance_too_low": cause(
        422,
        "cost_exceeds_allowance | Balance too low | This request needs {cost} and the balance of {name}"
        " covers at most {limit}. Add credits, or ask for less.",
        "custo_acima_do_limite | Saldo insuficiente | Esta requisição precisa de {cost} e o saldo de {name}"
        " cobre no máximo {limit}. Adicione créditos ou peça menos.",
        advice=_NEED_LESS_OR_GET_MORE,
        tip=Advice("More credits let it through too.", "Adicionar créditos também resolve."),
    ),
    # The caps on one API key. Each shares a code with the account's own refusal, as callers treat both alike.
    "api_key_limit": rate_limited(
        "This API key's cap allows {limit} requests per {period}.",
        "O teto desta chave de API permite {limit} requisições por {period}.",
        tip=_CAP_IS_ON_ONE_API_KEY,
    ),
    "api_key_cap_held": rate_limited(
        "What is left of this API key's cap on {quota} is held by requests that are still running.",
        "O saldo do teto de {quota} desta chave de API está reservado por requisições em andamento.",
        tip=Advice(
            "The cap may not be spent yet: try again once this API key's other requests have finished.",
            "O teto pode ainda não ter se esgotado: tente de novo quando as outras requisições terminarem.",
        ),
    ),
    "api_key_daily_cap": cause(
        429,
        "daily_quota_exceeded | Daily quota exceeded | This API key's cap on {quota} allows {limit} per day.",
        "cota_diaria_excedida | Cota diária excedida"
        " | O teto de {quota} desta chave de API permite {limit} por dia.",
        advice=_WAIT_FOR_NEXT_DAY,
        tip=_CAP_IS_ON_ONE_API_KEY,
    ),
    "api_key_monthly_cap": cause(
        429,
        "monthly_quota_exceeded | Monthly quota exceeded"
        " | This API key's cap on {quota} allows {limit} per month.",
        "cota_mensal_excedida | Cota mensal excedida"
        " | O teto de {quota} desta chave de API permite {limit} por mês.",
        advice=_WAIT_FOR_NEXT_MONTH,
        tip=_CAP_IS_ON_ONE_API_KEY,
    ),
    "api_key_cap_too_low": cause(
        422,
        "cost_exceeds_allowance | Cost exceeds the allowance | This request costs {cost} and this API key's"
        " cap ({name}) allows at most {limit}. Waiting will not help.",
        "custo_acima_do_limite | Custo acima do limite | Esta requisição custa {cost} e o teto desta chave"
        " de API ({name}) permite no máximo {limit}. Esperar não resolve.",
        advice=_NEED_LESS_OR_GET_MORE,
        tip=_CAP_IS_ON_ONE_API_KEY,
    ),
    # Who may call
    "unauthenticated": cause(
        401,
        "unauthenticated | Unauthenticated"
        " | Send valid credentials in Authorization: Bearer or in X-API-Key.",
        "nao_autenticado | Não autenticado"
        " | Envie credenciais válidas em Authorization: Bearer ou em X-API-Key.",
        advice=Advice(
            "The {credentials} is missing, unknown, expired or revoked. Retrying with it will not help.",
            "A credencial ({credentials}) está ausente, é desconhecida, expirou ou foi revogada."
            " Repetir com ela não resolve.",
        ),
    ),
    "insufficient_scope": cause(
        403,
        "insufficient_scope | Insufficient scope | These credentials lack the scope {scope}.",
        "escopo_insuficiente | Escopo insuficiente | Esta credencial não tem o escopo {scope}.",
        advice=Advice(
            "Use an {credentials} that has the scope named in the message.",
            "Use uma {credentials} que tenha o escopo indicado na mensagem.",
        ),
    ),
    "caller_rejected": cause(
        403,
        "caller_rejected | Caller rejected | The application did not accept this caller.",
        "chamador_recusado | Chamador recusado | A aplicação não aceitou este chamador.",
        advice=Advice(
            "Check your credentials, or contact the API's support. Retrying with them will not help.",
            "Confira suas credenciais ou fale com o suporte da API. Repetir com elas não resolve.",
        ),
        on_any_route=True,
    ),
    "account_suspended": cause(
        403,
        "account_suspended | Account suspended | This account is suspended.",
        "conta_suspensa | Conta suspensa | Esta conta está suspensa.",
        advice=Advice("Contact the API's support.", "Entre em contato com o suporte da API."),
    ),
    "origin_denied": cause(
        403,
        "address_not_allowed | Address not allowed | This address may not call this API.",
        "endereco_nao_permitido | Endereço não permitido | Este endereço não pode chamar esta API.",
        advice=Advice(
            "Your address is blocked or not allowed. Call from another, or ask for yours to be allowed.",
            "Seu endereço está bloqueado ou não é permitido. Use outro ou solicite a liberação do seu.",
        ),
        on_any_route=True,
    ),
    "answer_not_relayed": cause(
        403,
        "answer_not_relayed | Answer not relayed | The proxy in front of this API cannot pass this page on.",
        "resposta_nao_repassada | Resposta não repassada"
        " | O proxy à frente desta API não consegue repassar esta página.",
        advice=Advice(
            "The page exists, but this server is not set up to deliver it. Tell the API's support.",
            "A página existe, mas este servidor não está configurado para entregá-la. Avise o suporte"
            " da API.",
        ),
        on_any_route=True,
    ),
    # Requests that cannot be read
    "ambiguous_path": invalid(
        "This path can be read in more than one way. Spell it exactly as the API documents it.",
        "Este caminho admite mais de uma leitura. Escreva-o exatamente como a API o documenta.",
        on_any_route=True,
    ),
    "invalid_header": invalid(
        "The header {header} is malformed or repeated.",
        "O cabeçalho {header} está malformado ou repetido.",
        on_any_route=True,
    ),
    "malformed_request": invalid(
        "This is not valid HTTP.", "Esta requisição não é HTTP válido.", on_any_route=True
    ),
    "incomplete_body": invalid(
        "The body ended before it was whole.", "O corpo chegou incompleto.", on_any_route=True
    ),
    "headers_too_large": cause(
        431,
        "headers_too_large | Headers too large | The request line and headers exceed {limit} bytes.",
        "cabecalhos_grandes_demais | Cabeçalhos grandes demais"
        " | A linha de requisição e os cabeçalhos excedem {limit} bytes.",
        advice=Advice("Shorten the URL or the headers.", "Reduza a URL ou os cabeçalhos."),
        on_any_route=True,
    ),
    "caller_too_slow": cause(
        408,
        "request_timeout | Request timeout | The request took too long to arrive.",
        "requisicao_lenta_demais | Requisição lenta demais | A requisição demorou demais para chegar.",
        advice=Advice("Send it again, without long pauses.", "Reenvie sem pausas longas."),
        on_any_route=True,
    ),
    # Idempotency keys
    "idempotency_key_required": cause(
        400,
        "idempotency_key_required | Idempotency key required | Send an Idempotency-Key header.",
        "chave_de_idempotencia_ausente | Chave de idempotência ausente | Envie o cabeçalho Idempotency-Key.",
        advice=Advice(
            "This route runs nothing without an idempotency key. Use a new one for each operation.",
            "Esta rota não executa nada sem uma chave de idempotência. Use uma nova a cada operação.",
        ),
    ),
    "request_in_progress": cause(
        409,
        "request_in_progress | Request in progress | A request with this idempotency key is still running.",
        "requisicao_em_andamento | Requisição em andamento"
        " | Uma requisição com esta chave de idempotência ainda está em andamento.",
        advice=Advice(
            "Wait the seconds in `Retry-After` and repeat it with the same idempotency key.",
            "Espere os segundos de `Retry-After` e repita com a mesma chave de idempotência.",
        ),
    ),
    "idempotency_key_reused": cause(
        422,
        "idempotency_key_reused | Idempotency key reused"
        " | This idempotency key was used for a different request.",
        "chave_de_idempotencia_reutilizada | Chave de idempotência reutilizada"
        " | Esta chave de idempotência foi usada em outra requisição.",
        advice=Advice(
            "Use a new idempotency key for a new operation. To repeat one, send exactly the same request.",
            "Use uma nova chave de idempotência para uma nova operação. Para repetir, envie exatamente"
            " a mesma requisição.",
        ),
    ),
    "outcome_unknown": cause(
        500,
        "outcome_unknown | Outcome unknown"
        " | The first attempt may have run and its answer was lost. Check before using a new key.",
        "resultado_desconhecido | Resultado desconhecido"
        " | A primeira tentativa pode ter sido executada e a resposta se perdeu. Confira antes de repetir.",
        advice=Advice(
            "Find out whether the operation took effect. Only if it did not, send it with a new"
            " idempotency key.",
            "Verifique se a operação teve efeito. Só reenvie, com uma nova chave de idempotência, se"
            " não teve.",
        ),
    ),
    "response_not_kept": cause(
        410,
        "response_not_kept | Response not kept"
        " | The first attempt was answered with {status}. That response is not stored.",
        "resposta_nao_guardada | Resposta não guardada"
        " | A primeira tentativa foi respondida com {status}. Essa resposta não está guardada.",
        advice=Advice(
            "The operation has already run, in whole or in part. Look up its result instead of repeating it.",
            "A operação já foi executada, no todo ou em parte. Consulte o resultado em vez de repeti-la.",
        ),
    ),
    "too_many_idempotency_keys": cause(
        429,
        "too_many_idempotency_keys | Too many idempotency keys"
        " | This account may use {limit} new idempotency keys per {period}.",
        "chaves_de_idempotencia_demais | Chaves de idempotência demais"
        " | Esta conta pode usar {limit} novas chaves de idempotência por {period}.",
        advice=Advice(
            "Wait the seconds in `Retry-After`. Idempotency keys already in use still work.",
            "Espere os segundos de `Retry-After`. As chaves de idempotência já usadas continuam valendo.",
        ),
    ),
    # Failures on the server's side
    "store_unavailable": cause(
        503,
        "rate_limit_unavailable | Service unavailable"
        " | Limits cannot be checked now. The request did not run.",
        "servico_indisponivel | Serviço indisponível"
        " | Não é possível verificar os limites agora. A requisição não foi executada.",
        advice=Advice(
            "Wait at least the seconds in `Retry-After`, and longer each time it recurs.",
            "Espere pelo menos os segundos de `Retry-After`, e mais a cada nova falha.",
        ),
    ),
    "issuer_unavailable": cause(
        503,
        "issuer_unavailable | Token issuer unavailable"
        " | The token cannot be checked now. The request did not run.",
        "emissor_indisponivel | Emissor de tokens indisponível"
        " | Não é possível verificar o token agora. A requisição não foi executada.",
        advice=Advice(
            "The token may be valid. Wait at least the seconds in `Retry-After`, and send it again.",
            "O token pode ser válido. Espere pelo menos os segundos de `Retry-After` e reenvie.",
        ),
    ),
    "shutting_down": cause(
        503,
        "shutting_down | Shutting down | This server is shutting down. The request did not run.",
        "servidor_encerrando | Servidor encerrando"
        " | Este servidor está encerrando. A requisição não foi executada.",
        advice=Advice(
            "Wait the seconds in `Retry-After` and send it again, on a new connection.",
            "Espere os segundos de `Retry-After` e reenvie, em uma nova conexão.",
        ),
        on_any_route=True,
    ),
    "application_error": cause(
        500,
        "internal_error | Internal error | The application failed while answering.",
        "erro_interno | Erro interno | A aplicação falhou ao responder.",
        advice=Advice(
            "The request may have run. Retry with growing waits if it is safe to repeat.",
            "A requisição pode ter sido executada. Se for seguro repeti-la, tente de novo com esperas"
            " crescentes.",
        ),
        on_any_route=True,
    ),
    "upstream_unavailable": cause(
        502,
        "upstream_unavailable | Upstream unavailable | The API behind this gateway gave no valid answer.",
        "origem_indisponivel | Origem indisponível | A API atrás deste gateway não deu uma resposta válida.",
        advice=Advice(
            "The request may have run. Retry with growing waits if it is safe to repeat.",
            "A requisição pode ter sido executada. Se for seguro repeti-la, tente de novo com esperas"
            " crescentes.",
        ),
        on_any_route=True,
    ),
    "upstream_timeout": cause(
        504,
        "upstream_timeout | Upstream timeout | The API behind this gateway took too long to answer.",
        "tempo_esgotado | Tempo esgotado | A API atrás deste gateway demorou demais para responder.",
        advice=Advice(
            "The request may have run, or still be running. Retry with growing waits if it is safe to"
            " repeat.",
            "A requisição pode ter sido executada ou ainda estar em andamento. Se for seguro repeti-la,"
            " tente de novo com esperas crescentes.",
        ),
        on_any_route=True,
    ),
    **BODY_CAUSES,
}

# The message that replaces a cause's usual one, by language, when some of the allowance is left but less than
# the request needs.
PARTLY_SPENT = {
    "unit_limit": {
        "en": "This request needs {cost} {unit} and the limit {name} has only {left} left for now.",
        "pt": "Esta requisição precisa de {cost} {unit} e o limite {name} só tem {left} no momento.",
    },
    "daily_quota": {
        "en": "This request needs {cost} and the quota {name} has only {left} left today.",
        "pt": "Esta requisição precisa de {cost} e a cota {name} só tem {left} de saldo hoje.",
    },
    "monthly_quota": {
        "en": "This request needs {cost} and the quota {name} has only {left} left this month.",
        "pt": "Esta requisição precisa de {cost} e a cota {name} só tem {left} de saldo neste mês.",
    },
    "api_key_daily_cap": {
        "en": "This request needs {cost} and this API key's cap on {quota} has only {left} left today.",
        "pt": "Esta requisição precisa de {cost} e o teto de {quota} desta chave de API só tem {left} hoje.",
    },
    "api_key_monthly_cap": {
        "en": "This request needs {cost} and this API key's cap on {quota} has only {left} left this month.",
        "pt": "Esta requisição precisa de {cost} e o teto de {quota} desta chave de API só tem {left}"
        " neste mês.",
    },
}

# The message of a 401 if the application's `identify` reads the credentials. Comporta does not know where
# those go.
UNAUTHENTICATED_WITH_IDENTIFY = {"en": "Send valid credentials.", "pt": "Envie credenciais válidas."}
