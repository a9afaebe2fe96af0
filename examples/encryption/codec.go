package main

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
)

// keyring gives out 32-byte keys by their ids, as a key service does. An id has no colon.
type keyring interface {
	Current(ctx context.Context) (id string, err error)
	Key(ctx context.Context, id string) ([]byte, error)
}

// encrypted is a [msgflux.Codec] that writes the key's id, a colon, and the message's JSON
// under AES-GCM. Each message names its key, so the current key can change at any time.
type encrypted struct{ keys keyring }

func (encrypted) Name() string { return "json+aes-gcm" }

func (e encrypted) Marshal(ctx context.Context, msg any) ([]byte, error) {
	plain, err := json.Marshal(msg)
	if err != nil {
		return nil, err
	}
	id, err := e.keys.Current(ctx)
	if err != nil {
		return nil, err
	}
	aead, err := e.cipher(ctx, id)
	if err != nil {
		return nil, err
	}
	return aead.Seal([]byte(id+":"), nil, plain, []byte(id)), nil
}

func (e encrypted) Unmarshal(ctx context.Context, data []byte, msg any) error {
	id, sealed, found := bytes.Cut(data, []byte(":"))
	if !found {
		return errors.New("the payload names no key")
	}
	aead, err := e.cipher(ctx, string(id))
	if err != nil {
		// The key service may be down, or a new key may not have reached this process yet.
		return msgflux.RetryAfter(10*time.Second, err)
	}
	plain, err := aead.Open(nil, nil, sealed, id)
	if err != nil {
		return err
	}
	if json.Unmarshal(plain, msg) != nil {
		// The decoder's own error may quote the message, and errors are stored unencrypted.
		return fmt.Errorf("the decrypted JSON does not fit a %T", msg)
	}
	return nil
}

func (e encrypted) cipher(ctx context.Context, id string) (cipher.AEAD, error) {
	key, err := e.keys.Key(ctx, id)
	if err != nil {
		return nil, fmt.Errorf("get the key %.40q: %w", id, err)
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
