// What every view of a message needs, however deep it is.
import { createContext, useContext } from "../view.js";

/** `{api, fetchFile, userName, conversation}`. Without a `conversation`, the messages are only to be read. */
export const Reading = createContext(null);
export const useReading = () => useContext(Reading);
