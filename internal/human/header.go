package human

import (
	"maps"
	"regexp"
)

// Hidden stands in for text that is not shown.
const Hidden = "[hidden]"

const secretWords = `token|secret|password|passwd|passphrase|passcode|pwd|credential|signature|session|cookie|jwt|bearer|[cx]srf`

var (
	credentialName = regexp.MustCompile(`(?i)` + secretWords + `|auth(ori[sz]|[^o]|$)|assertion|hmac|keys?\W*$|api\W*_?key|(^|[^a-z])(pass|otp|pin|sig|sid)($|[^a-z])`)
	// These keys only say where a message belongs, which is what an operator looks for.
	harmlessKey = regexp.MustCompile(`(?i)^(x[-_])?(idempotency|partition|routing|ordering|message|cache|shard)[-_.]?key$`)
	// An HTTP authorization, a JSON Web Token, a URL with a password, or a secret parameter.
	credentialValue = regexp.MustCompile(`(?i:\bbearer\s+\S)|\bBasic [\w+/]{8,}=*$|\beyJ[\w-]+\.[\w-]+\.|://[^/\s]*:[^/\s]+@|` +
		`(?i:(` + secretWords + `|api[-_]?key)[\w-]*"?\s*[=:])`)
)

// Headers returns a copy of headers in which each value is [Hidden] if it or its
// name has the look of a credential. In doubt it hides.
func Headers(headers map[string]string) map[string]string {
	shown := maps.Clone(headers)
	for name, value := range headers {
		if credentialName.MatchString(name) && !harmlessKey.MatchString(name) || credentialValue.MatchString(value) {
			shown[name] = Hidden
		}
	}
	return shown
}
