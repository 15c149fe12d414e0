// What every view of a message needs, however deep it is.
import { createContext, useContext } from "../view.js";

/** `{api, fetchFile, userName, conversation, isPaused}`, as `Messages` was given them. */
export const Reading = createContext(null);
export const useReading = () => useContext(Reading);
