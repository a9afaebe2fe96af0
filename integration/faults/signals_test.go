//go:build !unix

package faults

import "testing"

func TestFaults(t *testing.T) {
	t.Skip("these tests stop, resume and kill processes with signals, which only Unix has")
}
