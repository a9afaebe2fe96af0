package pgstore

import (
	"context"
	"fmt"

	"github.com/msgflux-go/msgflux/store"
)

// receipt names a transaction, and rows that exist only if one insert in it
// committed. The transaction's status would not do: the insert may have been
// rolled back to a savepoint, and a crash can give the id to another transaction.
type receipt struct {
	xid string
	// A message that the insert stored, if any. It is proof until it is purged.
	seq int64
	id  string
	// A row of tx_marks, if there is no such message or it will not do. A crash can
	// give its number to another too, so its time goes with it.
	mark, markedAt int64
}

const markSQL = `
	INSERT INTO {schema}.tx_marks (xid, at) VALUES (pg_current_xact_id(), {now})
	RETURNING xid::text, id, (extract(epoch FROM at) * 1000000)::bigint`

const receiptFormat = "%s %d %d %d %q"

func (r receipt) encode() store.Receipt {
	return store.Receipt(fmt.Sprintf(receiptFormat, r.xid, r.mark, r.markedAt, r.seq, r.id))
}

func parseReceipt(text store.Receipt) (r receipt, err error) {
	if _, err := fmt.Sscanf(string(text), receiptFormat, &r.xid, &r.mark, &r.markedAt, &r.seq, &r.id); err != nil {
		return r, fmt.Errorf("pgstore: %w: %q is not one of its receipts", store.ErrRejected, text)
	}
	return r, nil
}

// fatesSQL decides in one snapshot whether a transaction has ended and whether
// its rows exist.
const fatesSQL = `
	SELECT r.n, EXISTS (SELECT FROM {schema}.messages m WHERE m.seq = r.seq AND m.id || '' = r.id OFFSET 0)
		OR EXISTS (
			SELECT FROM {schema}.tx_marks k
			WHERE k.id = r.mark AND k.xid = r.xid::xid8 AND (extract(epoch FROM k.at) * 1000000)::bigint = r.marked_at OFFSET 0)
	FROM unnest(@xids::text[], @seqs::bigint[], @ids::text[], @marks::bigint[], @marked_at::bigint[])
		WITH ORDINALITY r(xid, seq, id, mark, marked_at, n)
	WHERE pg_visible_in_snapshot(r.xid::xid8, (SELECT pg_current_snapshot()))`

func (s transactions) Fates(ctx context.Context, texts []store.Receipt) (fates []store.Fate, err error) {
	receipts := make([]receipt, len(texts))
	for i, text := range texts {
		if receipts[i], err = parseReceipt(text); err != nil {
			return nil, err
		}
	}
	fates = make([]store.Fate, len(receipts))
	var spent []int64
	var n int
	var exists bool
	t := s.begin(relaxed)
	q := t.add(fatesSQL, params{
		"xids":      column(receipts, func(r receipt) string { return r.xid }),
		"seqs":      column(receipts, func(r receipt) int64 { return r.seq }),
		"ids":       column(receipts, func(r receipt) string { return r.id }),
		"marks":     column(receipts, func(r receipt) int64 { return r.mark }),
		"marked_at": column(receipts, func(r receipt) int64 { return r.markedAt }),
	})
	each(q, []any{&n, &exists}, func() {
		if fates[n-1] = store.RolledBack; exists {
			fates[n-1] = store.Committed
			if r := receipts[n-1]; r.seq != 0 && r.mark != 0 {
				spent = append(spent, r.mark)
			}
		}
	})
	if err := t.commit(ctx, s.own, "watch transactions"); err != nil {
		return nil, err
	}
	s.dropMarks(ctx, spent)
	return fates, nil
}

const dropMarksSQL = `
	DELETE FROM {schema}.tx_marks WHERE id = ANY (ARRAY(
		SELECT id FROM {schema}.tx_marks WHERE id = ANY (@marks::bigint[]) FOR UPDATE SKIP LOCKED))`

// dropMarks removes marks whose messages are proof enough from now on. It must
// follow the answer, whose reply could be lost. If it fails, a purge takes them.
func (s transactions) dropMarks(ctx context.Context, marks []int64) {
	if len(marks) > 0 {
		t := s.begin(relaxed)
		t.add(dropMarksSQL, params{"marks": marks})
		_ = t.commit(ctx, s.own, "drop marks")
	}
}
