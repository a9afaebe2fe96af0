package dashboard

import (
	"net/url"
	"strconv"
	"testing"
)

func TestAmendCopiesEachParameterOnce(t *testing.T) {
	const parameters = 1000
	base := url.Values{}
	for i := range parameters {
		base.Set(strconv.Itoa(i), "x")
	}
	// One allocation holds each value. Another would be a list made anew for each.
	if got := testing.AllocsPerRun(3, func() { amend(base, "page", "dead") }); got > 1.5*parameters {
		t.Errorf("%v allocations for %d parameters", got, parameters)
	}
}
