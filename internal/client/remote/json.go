package remote

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"connectrpc.com/connect/v2"
)

// GetJSON reads a route that is not a procedure, with the retries of [Call].
func GetJSON[T any](ctx context.Context, p *Pool, path string) (T, error) {
	return retry(ctx, p, 2*FirstAttempt, func(ctx context.Context, addr string) (result T, err error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.scheme+"://"+addr+path, nil)
		if err != nil {
			return result, err
		}
		res, err := p.Do(req)
		if err != nil {
			return result, connect.NewError(connect.CodeUnavailable, err.Error()).WithCause(err)
		}
		defer res.Body.Close()
		body, err := io.ReadAll(io.LimitReader(res.Body, maxResponseBytes))
		if err != nil {
			return result, err
		}
		if res.StatusCode == http.StatusOK {
			err = json.Unmarshal(body, &result)
			return result, err
		}
		code := connect.CodeUnimplemented
		switch res.StatusCode {
		case http.StatusServiceUnavailable:
			code = connect.CodeUnavailable
		case http.StatusUnauthorized, http.StatusForbidden:
			code = connect.CodePermissionDenied
		}
		return result, connect.NewError(code, fmt.Sprintf("%s: %.200q", res.Status, bytes.TrimSpace(body)))
	})
}
