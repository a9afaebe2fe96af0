package pgstore

import (
	"context"
	"encoding/json"

	"github.com/msgflux-go/msgflux/store"
)

// holdersSQL returns JSON, which any driver can scan. It includes the payloads only
// with @content.
const holdersSQL = `
	SELECT coalesce(json_agg(json_build_object(
		'ID', id, 'Type', type, 'Nonce', nonce, 'Seq', seq, 'Cancelled', cancelled, 'Key', key, 'Tenant', tenant, 'Encoding', encoding,
		'Payload', CASE WHEN @content::boolean THEN encode(payload, 'base64') END
	)), '[]')::text
	FROM {schema}.messages WHERE id = ANY (@ids::text[])`

// holder is the message that has an id.
type holder struct {
	store.Message
	Seq       int64
	Cancelled bool
}

func (h holder) placement() store.Placement {
	return store.Placement{Status: store.Duplicate, Seq: h.Seq, HolderType: h.Type, HolderNonce: h.Nonce, HolderCancelled: h.Cancelled}
}

func (s *Store) holders(ctx context.Context, ids []string) (map[string]holder, error) {
	var found string
	t := s.begin(relaxed)
	into(t.add(holdersSQL, params{"ids": ids, "content": true}), &found)
	if err := t.commit(ctx, s.own, "look for duplicates"); err != nil {
		return nil, err
	}
	return parseHolders(found)
}

func parseHolders(found string) (map[string]holder, error) {
	var list []holder
	if err := json.Unmarshal([]byte(found), &list); err != nil {
		return nil, wrap("look for duplicates", err)
	}
	holders := make(map[string]holder, len(list))
	for _, h := range list {
		holders[h.ID] = h
	}
	return holders, nil
}
