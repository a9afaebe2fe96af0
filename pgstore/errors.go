package pgstore

import (
	"errors"
	"fmt"
	"strings"

	"github.com/msgflux-go/msgflux/store"
)

const (
	uniqueViolation       = "23505"
	readOnlyTransaction   = "25006"
	serializationFailure  = "40001"
	deadlockDetected      = "40P01"
	insufficientPrivilege = "42501"
	duplicateTable        = "42P07"
	lockNotAvailable      = "55P03"
	queryCanceled         = "57014"
)

func sqlState(err error) string {
	// Both pgx and lib/pq have this method.
	if coded, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err); ok {
		return coded.SQLState()
	}
	return ""
}

// wrap names the package and the work, and marks errors that a repeat cannot
// cure: bad data, a broken constraint, a missing object or right.
func wrap(doing string, err error) error {
	err = hideConnectError(err)
	code := sqlState(err)
	switch {
	case err == nil:
		return nil
	// A pooler that loses a prepared statement causes 42P05, which passes.
	case strings.HasPrefix(code, "22"), strings.HasPrefix(code, "23"), strings.HasPrefix(code, "3F"),
		strings.HasPrefix(code, "42") && code != "42P05", strings.HasPrefix(code, "54"):
		return fmt.Errorf("pgstore: %s: %w: %w", doing, store.ErrRejected, err)
	case code == "42P05" || code == "26000":
		return fmt.Errorf("pgstore: %s: %w (behind PgBouncer, add default_query_exec_mode=cache_describe to the URL)", doing, err)
	}
	return fmt.Errorf("pgstore: %s: %w", doing, err)
}
